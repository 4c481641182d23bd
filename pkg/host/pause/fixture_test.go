package pause

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/moby/sys/mountinfo"
	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

const (
	uidA = "0a1b2c3d-1111-4222-8333-44445555aaaa"
	uidB = "0a1b2c3d-1111-4222-8333-44445555bbbb"
	uidC = "0123456789abcdef0123456789abcdef"

	// ample is a limit that no test reaches.
	ample = 3 * time.Minute
)

var must = testenv.Must

func TestMain(m *testing.M) {
	if len(os.Args) == 5 && os.Args[1] == "driver" {
		fmt.Println(pauseForEver(os.Args[2], os.Args[3], os.Args[4]))
		return
	}
	if len(os.Args) == 3 && os.Args[1] == "mapper" {
		fmt.Println(mapForEver(os.Args[2]))
		return
	}
	testenv.SeedProperties(300)
	goleak.VerifyTestMain(m)
}

// pauseForEver is the whole life of a driver process: it pauses a pod by its UID, or a filesystem by its path.
// With "kill " or "guard " before a UID it does that instead.
func pauseForEver(hostPath, state, what string) error {
	_, _ = bufio.NewReader(os.Stdin).ReadString('\n') // the test may first move this process
	host, err := linux.OpenDir(hostPath, nil)
	if err != nil {
		return err
	}
	p, err := Open(host, state)
	if err != nil {
		return err
	}
	if uid, ok := strings.CutPrefix(what, "kill "); ok {
		return p.Kill(mountsOf(uid))
	}
	if uid, ok := strings.CutPrefix(what, "guard "); ok {
		fmt.Println(p.Guard(permit(shortPermit, uid)))
		time.Sleep(ample)
	}
	work := func(ctx context.Context) error {
		fmt.Println("paused")
		<-ctx.Done()
		return nil
	}
	if !filepath.IsAbs(what) {
		_, err = p.Pods(context.Background(), mountsOf(what), ample, work)
		return err
	}
	root, err := linux.OpenDir(what, nil)
	if err == nil {
		_, err = p.Filesystem(context.Background(), root, []string{what}, ample, work)
	}
	return err
}

// node is a host's root that shows only cgroups of the test's own, and a state folder.
type node struct {
	t                    *testing.T
	root, state, cgroups string
	v1                   bool
	hook                 linux.Hook
}

func newNode(t *testing.T) *node {
	return &node{t: t, root: testenv.TempDir(t), state: testenv.TempDir(t)}
}

func onEachVersion(t *testing.T, test func(t *testing.T, n *node)) {
	t.Run("v1", func(t *testing.T) { test(t, newNode(t).withCgroups("freezer")) })
	t.Run("v2", func(t *testing.T) { test(t, newNode(t).withCgroups("")) })
}

// withCgroups binds a new cgroup below the node's /sys/fs/cgroup: of version 1 at "freezer", else of version 2.
func (n *node) withCgroups(at string) *node {
	testenv.NeedRoot(n.t)
	n.v1, n.cgroups = at == "freezer", filepath.Join(n.root, "sys/fs/cgroup", at)
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter("/sys/fs/cgroup"))
	must(n.t, err)
	i := slices.IndexFunc(mounts, func(m *mountinfo.Info) bool {
		return n.v1 && m.FSType == "cgroup" && strings.Contains(m.VFSOptions, "freezer") ||
			!n.v1 && m.FSType == "cgroup2"
	})
	if i < 0 && n.v1 {
		n.t.Skip("this machine was booted without cgroup v1, which nothing can install")
	}
	if i < 0 {
		testenv.Missing(n.t, "needs cgroup v2 under /sys/fs/cgroup")
	}
	own, err := os.MkdirTemp(mounts[i].Mountpoint, "localpath-test")
	must(n.t, err)
	must(n.t, os.MkdirAll(n.cgroups, 0o755))
	must(n.t, unix.Mount(own, n.cgroups, "", unix.MS_BIND, ""))
	n.t.Cleanup(func() {
		for _, point := range slices.Backward(testenv.MountsBelow(n.t, n.cgroups)) {
			must(n.t, unix.Unmount(point, unix.MNT_DETACH))
		}
		testenv.Eventually(n.t, func() error {
			return exec.Command("find", own, "-depth", "-type", "d", "-delete").Run()
		})
	})
	return n
}

func openDir(t *testing.T, path string, hook linux.Hook) *linux.Dir {
	dir, err := linux.OpenDir(path, hook)
	must(t, err)
	t.Cleanup(dir.Close)
	return dir
}

func (n *node) open() *Pauser {
	p, err := Open(openDir(n.t, n.root, n.hook), n.state)
	must(n.t, err)
	n.t.Cleanup(p.Close)
	return p
}

func (n *node) makeGroup(name string) string {
	group := filepath.Join(n.cgroups, name)
	must(n.t, os.MkdirAll(group, 0o755))
	return group
}

func (n *node) join(name string, pid int) {
	must(n.t, os.WriteFile(filepath.Join(n.makeGroup(name), "cgroup.procs"), []byte(strconv.Itoa(pid)), 0))
}

// setFrozen is another program's freeze or thaw.
func (n *node) setFrozen(name string, frozen bool) {
	file, value := "cgroup.freeze", map[bool]string{true: "1", false: "0"}
	if n.v1 {
		file, value = "freezer.state", map[bool]string{true: "FROZEN", false: "THAWED"}
	}
	must(n.t, linux.IgnoreMissing(os.WriteFile(filepath.Join(n.cgroups, name, file), []byte(value[frozen]), 0)))
}

func (n *node) groupAFrozen() bool {
	file := "cgroup.freeze"
	if n.v1 {
		file = "freezer.self_freezing"
	}
	text, err := os.ReadFile(filepath.Join(n.cgroups, groupA, file))
	must(n.t, err)
	return string(text) == "1\n"
}

func (n *node) noted() bool {
	text, err := os.ReadFile(filepath.Join(n.state, noteName))
	must(n.t, err)
	return strings.TrimSpace(string(text)) != "{}"
}

// startDriver runs pauseForEver, in a cgroup if one is named, and gives the first line that it prints.
// kill ends it and its watchdog, which leaves the thaw to the next driver.
func (n *node) startDriver(what, group string) (said string, kill func()) {
	driver := exec.Command(os.Args[0], "driver", n.root, n.state, what)
	in, inErr := driver.StdinPipe()
	out, outErr := driver.StdoutPipe()
	must(n.t, errors.Join(inErr, outErr, driver.Start()))
	end := func() { _, _ = driver.Process.Kill(), driver.Wait() }
	n.t.Cleanup(end)
	kill = func() { killWatchdog(n.t, driver.Process.Pid); end() }
	if group != "" {
		n.join(group, driver.Process.Pid)
		n.t.Cleanup(func() { n.setFrozen(filepath.Dir(group), false) })
	}
	must(n.t, in.Close())
	said, err := bufio.NewReader(out).ReadString('\n')
	must(n.t, err)
	return strings.TrimSpace(said), kill
}

// writer is a process that keeps appending to a file.
type writer struct {
	t    *testing.T
	file string
	pid  int
}

func startWriter(t *testing.T, dir string, place func(pid int)) writer {
	file := filepath.Join(dir, "lines")
	cmd := exec.Command("sh", "-c", `read -r _; while :; do echo line >>"$0"; sleep 0.002; done`, file)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	in, err := cmd.StdinPipe()
	must(t, errors.Join(err, cmd.Start()))
	t.Cleanup(func() { _, _ = unix.Kill(-cmd.Process.Pid, unix.SIGKILL), cmd.Wait() })
	place(cmd.Process.Pid)
	must(t, in.Close())
	w := writer{t: t, file: file, pid: cmd.Process.Pid}
	w.wantRunning()
	return w
}

// startPod runs a writer in a container below a pod's cgroup.
func (n *node) startPod(group string) writer { return n.startPodOn(group, testenv.TempDir(n.t)) }

func (n *node) startPodOn(group, dir string) writer {
	w := startWriter(n.t, dir, func(pid int) { n.join(group+"/container", pid) })
	n.t.Cleanup(func() { n.setFrozen(group, false) })
	return w
}

func (w writer) size() int64 {
	file, _ := linux.StatPath(w.file)
	return file.Size
}

func (w writer) wantRunning() {
	w.t.Helper()
	before := w.size()
	testenv.Eventually(w.t, func() error {
		if w.size() == before {
			return errors.New("the writer does not run")
		}
		return nil
	})
}

func (w writer) wantStill() {
	w.t.Helper()
	before := w.size()
	time.Sleep(50 * time.Millisecond)
	if after := w.size(); after != before {
		w.t.Errorf("a paused writer went from %d to %d bytes", before, after)
	}
}

func mountsOf(uids ...string) (points []string) {
	for _, uid := range uids {
		point := "/var/lib/kubelet/pods/" + uid + "/volumes/kubernetes.io~csi/pvc-1/mount"
		points = append(points, point, "/host"+point)
	}
	return points
}

func do(step func()) func(context.Context) error {
	return func(context.Context) error {
		step()
		return nil
	}
}

func never(t *testing.T) func(context.Context) error {
	return do(func() { t.Error("the work ran") })
}

func wantError(t *testing.T, err, kind error, words string) {
	t.Helper()
	if !errors.Is(err, kind) || !strings.Contains(err.Error(), words) {
		t.Fatalf("got %v, want %q with %q", err, kind, words)
	}
}
