// Package testenv gives tests real folders, mounts and filesystems of their own, and takes them away afterwards.
package testenv

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/tests/soak"
)

// Missing ends a test that lacks a prerequisite: in CI it fails, and elsewhere it is skipped with the reason.
func Missing(t testing.TB, reason string) {
	t.Helper()
	if os.Getenv("CI") != "" {
		t.Fatal("missing prerequisite: " + reason)
	}
	t.Skip(reason)
}

// NeedRoot is the prerequisite of any test that mounts.
func NeedRoot(t testing.TB) {
	t.Helper()
	if os.Geteuid() != 0 {
		Missing(t, "needs root, to mount")
	}
}

// NeedProgram is the prerequisite of a test that runs a program.
func NeedProgram(t testing.TB, name string) {
	t.Helper()
	if _, err := exec.LookPath(name); err != nil {
		Missing(t, "needs "+name+" on PATH")
	}
}

// SeedProperties has a package's property tests run that many checks from SEED. It prints the seed, which go test
// shows if the package fails. Call it from TestMain; -rapid.seed and -rapid.checks still override it.
func SeedProperties(checks int) {
	seed, err := soak.ReadSeed()
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(2)
	}
	fmt.Fprintf(os.Stderr, "SEED=%d\n", seed)
	_ = flag.Set("rapid.seed", strconv.FormatInt(seed, 10))
	_ = flag.Set("rapid.checks", strconv.Itoa(checks))
	_ = flag.Set("rapid.nofailfile", "true")
}

// TempDir makes a folder with a path short enough for a socket. At the end it is unmounted and removed.
func TempDir(t testing.TB) string {
	t.Helper()
	dir, err := os.MkdirTemp(tempParent(t), "lp")
	Must(t, err)
	dir, err = filepath.EvalSymlinks(dir)
	Must(t, err)
	t.Cleanup(func() {
		for _, point := range slices.Backward(MountsBelow(t, dir)) {
			_ = unix.Unmount(point, unix.MNT_DETACH)
		}
		if left := MountsBelow(t, dir); len(left) > 0 {
			t.Fatalf("cannot unmount %q", left)
		}
		remove := exec.CommandContext(context.Background(), "rm", "-rf", "--one-file-system", dir)
		if output, err := remove.CombinedOutput(); err != nil {
			t.Errorf("remove %s: %s", dir, output)
		}
	})
	return dir
}

// MountsBelow lists the mount points at or below dir, parents first.
func MountsBelow(t testing.TB, dir string) []string {
	t.Helper()
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(dir))
	Must(t, err)
	var points []string
	for _, m := range mounts {
		points = append(points, m.Mountpoint)
	}
	slices.Sort(points)
	return points
}

// Run runs a program that must succeed, and gives its output.
func Run(t testing.TB, program string, args ...string) string {
	t.Helper()
	output, err := exec.CommandContext(context.Background(), program, args...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s %q: %v\n%s", program, args, err, output)
	}
	return string(output)
}

// Must ends the test on an error.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Write makes a file and its parents.
func Write(t testing.TB, path, content string) {
	t.Helper()
	Must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	Must(t, os.WriteFile(path, []byte(content), 0o644))
}

// WantFile checks a file's content.
func WantFile(t testing.TB, path, content string) {
	t.Helper()
	if found, err := os.ReadFile(path); err != nil || string(found) != content {
		t.Fatalf("%s holds %q (%v), want %q", path, found, err, content)
	}
}

// Holds reports an error unless dir has exactly these entries, given in order.
func Holds(dir string, names ...string) error {
	entries, err := os.ReadDir(dir)
	var found []string
	for _, entry := range entries {
		found = append(found, entry.Name())
	}
	if err == nil && !slices.Equal(found, names) {
		return fmt.Errorf("%s holds %q, want %q", dir, found, names)
	}
	return err
}

// Eventually waits for check to succeed. The limit is only there to end a broken test.
func Eventually(t testing.TB, check func() error) {
	t.Helper()
	deadline := time.Now().Add(3 * time.Minute)
	for wait := time.Millisecond; ; wait = min(2*wait, 200*time.Millisecond) {
		err := check()
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			t.Fatal(err)
		}
		time.Sleep(wait)
	}
}
