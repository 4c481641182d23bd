//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/localpath-csi/localpath-csi/tests/docs"
	"github.com/localpath-csi/localpath-csi/tests/harness"
)

const (
	docsCommandTimeout = 2 * time.Minute
	// A page that shows this line of kubectl exec means the command to fail.
	failedInPod = "command terminated with exit code 1"
)

var (
	manifestName = regexp.MustCompile(`^# (\S+\.yaml)$`)
	// These change nothing, so they are repeated until the cluster has caught up with the page.
	readOnlyCommand = regexp.MustCompile(`^kubectl (get|logs|localpath (volumes|disks|explain|trash list))\b`)
	// Sizes, times and usage bars differ from run to run.
	measurement = regexp.MustCompile(`\b\d[0-9A-Za-z.]*|\[[#.]+\]`)
	// A move reports this only if the pod starts within a minute.
	downtime = regexp.MustCompile(`, with \S+ of downtime`)
)

// TestDocs runs the console blocks of each page from top to bottom. Package docs has the convention.
func TestDocs(t *testing.T) {
	t.Parallel()
	pages, err := docs.Read("../..")
	if err != nil {
		t.Fatal(err)
	}
	pages = slices.DeleteFunc(pages, func(page docs.Page) bool {
		return !slices.ContainsFunc(page.Blocks, func(b docs.Block) bool { return b.Language == "console" })
	})
	if len(pages) == 0 {
		t.Fatal("no page has a console block")
	}
	for _, page := range pages {
		name := strings.TrimSuffix(filepath.Base(page.Path), ".md")
		t.Run(name, func(t *testing.T) {
			shell := newDocsShell(t, parallel(t))
			shell.prepare(name)
			for _, block := range page.Blocks {
				shell.follow(block)
			}
		})
	}
}

// docsShell is a reader's shell: in a clone, with the plugin installed and the scenario's namespace as the default.
type docsShell struct {
	t   *testing.T
	s   *harness.Scenario
	dir string
	// The nodes that the page calls node1 and node2. Its example's volume is on the first.
	nodes []string
}

func newDocsShell(t *testing.T, s *harness.Scenario) *docsShell {
	sh := &docsShell{t: t, s: s, dir: t.TempDir()}
	for _, node := range s.SharedNodes(2) {
		sh.nodes = append(sh.nodes, node.Name)
	}
	plugin, err := s.PluginPath()
	s.Must(err)
	// On a busy machine a node can take longer to answer than the plugin waits by default.
	sh.write("kubectl-localpath", `#!/bin/sh
		[ "$1" = export ] || set -- "$@" --node-timeout=30s
		exec '`+plugin+`' "$@"`)
	s.Must(os.Symlink(s.Path("deploy"), filepath.Join(sh.dir, "deploy")))
	sh.write("kubeconfig", kubectl(s, "config", "view", "--minify", "--flatten"))
	sh.check("kubectl config set-context --current --namespace "+s.Namespace, nil)
	return sh
}

func (sh *docsShell) write(name, text string) {
	sh.s.Must(os.WriteFile(filepath.Join(sh.dir, name), []byte(text), 0o700))
}

// prepare starts the example that a page builds on.
func (sh *docsShell) prepare(page string) {
	example, pod, claim := "pod.yaml", "hello", "hello"
	switch page {
	case "README", "classes", "disks", "monitoring":
		return
	case "moves", "failover":
		example, pod, claim = "statefulset.yaml", "store-0", "data-store-0"
	case "trash":
		example, pod, claim = "trash.yaml", "notes", "notes"
		sh.s.Cleanup(func() { kubectl(sh.s, "delete", "--ignore-not-found", "storageclass/localpath-trash") })
	case "snapshots":
		sh.s.NeedSnapshots()
	case "backup":
		useBucket(sh.t, sh.s)
	case "schedules":
		example, pod, claim = "statefulset.yaml", "store-0", "data-store-0"
	}
	sh.check("kubectl apply -f deploy/examples/"+example, nil)
	waitStarts(sh.s, pod, 1)
	i := slices.Index(sh.nodes, sh.s.WaitVolume(claim).Node.Name)
	sh.nodes[0], sh.nodes[i] = sh.nodes[i], sh.nodes[0]
}

func (sh *docsShell) follow(block docs.Block) {
	text := strings.Join(block.Lines, "\n")
	switch block.Language {
	case "yaml":
		if name := manifestName.FindStringSubmatch(block.Lines[0]); name != nil {
			sh.write(name[1], sh.withRealNames(text))
			// What has no namespace would outlast the test.
			sh.s.Cleanup(func() { sh.check("kubectl delete --ignore-not-found --wait=false -f "+name[1], nil) })
		}
	case "console":
		for _, step := range strings.Split("\n"+text, "\n$ ")[1:] {
			lines := strings.Split(step, "\n")
			sh.check(sh.withRealNames(lines[0]), lines[1:])
		}
	}
}

func (sh *docsShell) withRealNames(text string) string {
	return strings.NewReplacer("node1", sh.nodes[0], "node2", sh.nodes[1],
		"namespace: default", "namespace: "+sh.s.Namespace).Replace(text)
}

// check fails the test unless a command succeeds, and prints the wanted lines.
func (sh *docsShell) check(command string, want []string) {
	var out string
	var failure error
	// The error would say only that the time is up.
	_ = wait.PollUntilContextTimeout(sh.s.Ctx, time.Second, docsCommandTimeout, true,
		func(context.Context) (bool, error) {
			out, failure = sh.run(command)
			if failure == nil || slices.Contains(want, failedInPod) {
				failure = sh.compare(out, want)
			}
			// The plugin refuses a restore from the trash until the old PV has gone.
			repeat := readOnlyCommand.MatchString(command) || strings.Contains(out, "try again when it is gone")
			return failure == nil || !repeat, nil
		})
	sh.t.Logf("$ %s\n%s", command, out)
	sh.s.Must(failure)
}

func (sh *docsShell) run(command string) (string, error) {
	ctx, cancel := context.WithTimeout(sh.s.Ctx, docsCommandTimeout)
	defer cancel()
	script := `cd "$0"; export PATH=$0:$PATH KUBECONFIG=$0/kubeconfig; ` + command
	out, err := sh.s.Command(ctx, "bash", "-eo", "pipefail", "-c", script, sh.dir).CombinedOutput()
	return string(out), err
}

// compare looks for the wanted lines in their order. There may be others between them, such as the rows of other
// tests. "…" stands for any text.
func (sh *docsShell) compare(out string, want []string) error {
	got := strings.Split(strings.ReplaceAll(out, sh.s.Namespace, "default"), "\n")
	for _, line := range want {
		if line == "" {
			continue
		}
		quoted := regexp.QuoteMeta(sh.stablePart(sh.withRealNames(line)))
		pattern := regexp.MustCompile("^" + strings.ReplaceAll(quoted, "…", ".*") + "$")
		i := slices.IndexFunc(got, func(printed string) bool { return pattern.MatchString(sh.stablePart(printed)) })
		if i < 0 {
			return fmt.Errorf("the page shows a line that the command did not print: %s", line)
		}
		got = got[i+1:]
	}
	return nil
}

// stablePart leaves out of a line the widths of columns, the measurements, and which node the scheduler chose.
func (sh *docsShell) stablePart(line string) string {
	words := strings.Fields(downtime.ReplaceAllString(line, ""))
	for i, word := range words {
		if slices.Contains(sh.nodes, strings.TrimRight(word, ".,:")) {
			words[i] = "NODE"
		}
	}
	return measurement.ReplaceAllString(strings.Join(words, " "), "N")
}
