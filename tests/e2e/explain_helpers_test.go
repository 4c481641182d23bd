//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

// The tests spell out the plugin's JSON themselves, so that a renamed field fails them.
type explanation struct {
	Status   string
	Findings []finding
	Volumes  []struct {
		Claim, Volume, Node, Disk, Path string
		Mounts                          []struct {
			Pod   string
			Paths []string
		}
	}
	Unchecked []string
}

type finding struct {
	Reason, Cause, Remedy, Command string
	Details                        []string
}

// asker runs the plugin in a scenario's namespace, as one user.
type asker struct {
	t     *testing.T
	s     *harness.Scenario
	flags []string
}

// asAdmin is patient with nodes, since the machine may be busy.
func asAdmin(t *testing.T, s *harness.Scenario) asker {
	return asker{t, s, []string{"--namespace=" + s.Namespace, "--node-timeout=1m"}}
}

// asTenant may view the scenario's namespace, and nothing else.
func asTenant(t *testing.T, s *harness.Scenario) asker {
	kubectl(s, "--namespace", s.Namespace, "create", "rolebinding", "tenant", "--clusterrole=view",
		"--user="+s.Namespace)
	return asAdmin(t, s).with("--as=" + s.Namespace)
}

func (a asker) with(flags ...string) asker {
	a.flags = slices.Concat(a.flags, flags)
	return a
}

func (a asker) run(args ...string) string {
	a.t.Helper()
	stdout, stderr, err := a.s.PluginStreams(slices.Concat(args, a.flags)...)
	a.t.Logf("$ kubectl localpath %s\n%s", strings.Join(args, " "), strings.TrimSpace(stderr+"\n"+stdout))
	a.s.Must(err)
	return stdout
}

func (a asker) decode(into any, args ...string) error {
	out, err := a.s.Plugin(slices.Concat(args, a.flags, []string{"--output=json"})...)
	if err != nil {
		return err
	}
	return json.Unmarshal([]byte(out), into)
}

// refuses checks that a command fails, and for the reason given.
func (a asker) refuses(reason string, args ...string) {
	a.t.Helper()
	out, err := a.s.Plugin(slices.Concat(args, a.flags)...)
	if err == nil {
		a.t.Fatalf("%q printed %q, want it to fail with %q", args, out, reason)
	}
	a.t.Logf("$ kubectl localpath %s\n%v", strings.Join(args, " "), err)
	contains(a.t, fmt.Sprint(args), err.Error(), reason)
}

// explains waits until the only finding about a target has this reason and these words, and checks the text that shows
// it.
func (a asker) explains(target, reason string, words ...string) (found finding) {
	a.t.Helper()
	a.s.Eventually(fmt.Sprintf("%s to be explained by %s with %q", target, reason, words), func() error {
		var got explanation
		if err := a.decode(&got, "explain", target); err != nil {
			return err
		}
		for _, found = range got.Findings {
			text := fmt.Sprint(found)
			if len(got.Findings) == 1 && found.Reason == reason && !slices.ContainsFunc(words, func(w string) bool {
				return !strings.Contains(text, w)
			}) {
				return nil
			}
		}
		time.Sleep(time.Second) // each try starts a process
		return fmt.Errorf("got %+v", got)
	})
	text := a.run("explain", target)
	contains(a.t, "the explanation", text, "Cause: "+found.Cause)
	contains(a.t, "the explanation", text, "Fix:   "+found.Remedy)
	return found
}

// shell runs a script with the plugin installed, as a user would have it.
func (a asker) shell(script string, args ...string) string {
	a.t.Helper()
	plugin, err := a.s.PluginPath()
	a.s.Must(err)
	command := append([]string{"-ec", `PATH=$1:$PATH; shift; ` + script, "sh", filepath.Dir(plugin)}, args...)
	out, err := a.s.Command(a.s.Ctx, "sh", command...).CombinedOutput()
	if err != nil {
		a.t.Fatalf("%s: %v: %s", script, err, out)
	}
	return strings.TrimSpace(string(out))
}

// follow runs the command that a finding advises.
func (a asker) follow(f finding) {
	a.t.Helper()
	if f.Command == "" {
		a.t.Fatalf("%+v has no command", f)
	}
	a.shell(f.Command)
}
