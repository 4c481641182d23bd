//go:build e2e

// Package e2e tests the shipped manifest and image on real kubelets with the real sidecars.
//
//	make image && go test -count=1 -tags e2e ./tests/e2e/
//
// Package harness lists the variables that choose the cluster.
package e2e

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

var (
	cluster     *harness.Cluster
	unavailable error // why there is no cluster
)

func TestMain(m *testing.M) {
	// The tests mostly wait, so by default more of them run at once than there are cores.
	_ = flag.Set("test.parallel", "6")
	flag.Parse()
	if err := run(m); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// run leaves the tests' own result to the testing package, which exits with it when TestMain returns.
func run(m *testing.M) (err error) {
	if flag.Lookup("test.list").Value.String() != "" {
		m.Run()
		return nil
	}
	cluster, err = harness.Start()
	if errors.Is(err, harness.ErrUnavailable) && os.Getenv("CI") != "true" {
		unavailable = err
		m.Run()
		return nil
	}
	if err != nil {
		return err
	}
	defer warmBucket()()
	if err = cluster.UseSnapshots(); err == nil {
		err = cluster.InstallDriver()
	}
	if err == nil {
		m.Run()
	}
	return errors.Join(err, cluster.Close())
}

// alone begins a test that changes the whole cluster, and so runs with no other.
func alone(t *testing.T) *harness.Scenario {
	t.Helper()
	if unavailable != nil {
		t.Skip(unavailable)
	}
	return cluster.Scenario(t)
}

// parallel begins a test that keeps to its own namespace, classes and nodes.
func parallel(t *testing.T) *harness.Scenario {
	t.Helper()
	t.Parallel()
	return alone(t)
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %#v, want %#v", what, got, want)
	}
}

func contains(t *testing.T, what, got, want string) {
	t.Helper()
	if !strings.Contains(got, want) {
		t.Fatalf("%s: got %q, want it to hold %q", what, got, want)
	}
}

// refused checks that a script fails in a pod, and for the reason given.
func refused(t *testing.T, s *harness.Scenario, pod, script, reason string) {
	t.Helper()
	_, err := s.TryExec(pod, script)
	if err == nil {
		t.Fatalf("%s worked in pod %s, want %q", script, pod, reason)
	}
	contains(t, script, err.Error(), reason)
}

// fill makes a claim, and a pod of the same name that writes the claim's name to /NAME/file and syncs it.
func fill(s *harness.Scenario, name string, node *harness.Node, options ...harness.ClaimOption) harness.Volume {
	s.CreateClaim(name, options...)
	s.RunPod(name, harness.Mount(name), harness.On(node))
	s.Exec(name, `echo "$1" | dd of="/$1/file" conv=fsync`, name)
	return s.WaitVolume(name)
}

// erase deletes what fill made, and waits until the disk is rid of it.
func erase(s *harness.Scenario, name string, volume harness.Volume) {
	s.DeletePod(name)
	s.DeleteClaim(name)
	s.WaitErased(volume)
}

// waitFilled waits until the pod that fill made runs again, and checks its file. After a node boots,
// only an exec tells a running pod from a stale status.
func waitFilled(t *testing.T, s *harness.Scenario, name string) {
	t.Helper()
	s.Eventually("pod "+name+" to run again", func() error {
		_, err := s.TryExec(name, "true")
		return err
	})
	equal(t, "the file in pod "+name, s.Exec(name, `cat "/$1/file"`, name), name)
}
