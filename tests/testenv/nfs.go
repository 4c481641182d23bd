//go:build vm

package testenv

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"
)

// Nobody is the user and the group that root is on an export with root_squash.
const Nobody = 65534

// NFS is the guest kernel's NFS server with one export. It and each of its clients have a network namespace of their
// own, so they share no cache, lease or connection, and tests may run in parallel.
type NFS struct {
	// Folder is what is exported, as the server sees it. It starts empty, with mode 0777.
	Folder string

	t       testing.TB
	server  *machine
	clients []*NFSClient
}

// NFSClient is one machine's hard mount of an export.
type NFSClient struct {
	Path string

	t               testing.TB
	machine         *machine
	source, options string
}

// NewNFS exports a new folder with options of exports(5), such as "root_squash" or "no_root_squash".
func NewNFS(t testing.TB, options string) *NFS {
	t.Helper()
	return ExportNFS(t, TempDir(t), options)
}

// ExportNFS is NewNFS for a folder of the test's, such as a small Filesystem.
func ExportNFS(t testing.TB, folder, options string) *NFS {
	t.Helper()
	if runtime.GOARCH != "amd64" {
		t.Skip("the guest has an NFS server only for amd64")
	}
	programs := os.Getenv("GUEST_NFS_PROGRAMS")
	if programs == "" {
		Missing(t, "needs the guest of tests/lab/vm, to run an NFS server")
	}
	Must(t, os.Chmod(folder, 0o777))
	n := &NFS{Folder: folder, t: t, server: newMachine(t, unix.CLONE_NEWNS)}
	n.server.do(func() error { return furnishServer(folder) })
	//nolint:misspell // the program's name
	n.server.run(programs+"/usr/sbin/exportfs", "-i", "-o", "rw,fsid=0,no_subtree_check,"+options, "*:/srv")
	n.server.serve("/run/rpcbind.sock", programs+"/sbin/rpcbind", "-f")
	// As Debian runs it: the server ignores the further groups that a client names.
	n.server.serve("", programs+"/usr/sbin/rpc.mountd", "--foreground", "--manage-gids")
	// Once this has told it that no client has state to reclaim, the server skips its grace time.
	n.server.serve("/var/lib/nfs/cld/main.sqlite", programs+"/usr/sbin/nfsdcld", "-F", "-p", "/run/rpc_pipefs",
		"-s", "/var/lib/nfs/cld")
	n.server.run(programs+"/usr/sbin/rpc.nfsd", "--grace-time", "10", "4")
	t.Cleanup(func() { n.server.run(programs+"/usr/sbin/rpc.nfsd", "0") })
	n.server.do(func() error { return os.WriteFile("/proc/fs/lockd/nlm_end_grace", []byte("Y\n"), 0) })
	return n
}

// furnishServer gives the server's mount namespace the folders and the user that Debian's packages would install.
func furnishServer(folder string) error {
	return errors.Join(
		unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""),
		unix.Mount(folder, "/srv", "", unix.MS_BIND, ""),
		unix.Unmount("/run", unix.MNT_DETACH), // or this namespace would keep other tests' mounts alive
		unix.Mount("tmpfs", "/run", "tmpfs", 0, ""),
		unix.Mount("tmpfs", "/var/lib", "tmpfs", 0, ""),
		unix.Mount("nfsd", "/proc/fs/nfsd", "nfsd", 0, ""),
		os.Mkdir("/run/rpc_pipefs", 0o755),
		unix.Mount("sunrpc", "/run/rpc_pipefs", "rpc_pipefs", 0, ""),
		os.MkdirAll("/var/lib/nfs/cld", 0o755),
		os.WriteFile("/var/lib/nfs/etab", nil, 0o644),
		os.WriteFile("/var/lib/nfs/rmtab", nil, 0o644),
		os.WriteFile("/run/passwd", []byte("root:x:0:0::/:\n_rpc:x:100:100::/:\n"), 0o644),
		unix.Mount("/run/passwd", "/etc/passwd", "", unix.MS_BIND, ""),
	)
}

// Mount mounts the export on a new client, with a version such as "3", "4.1" or "4.2" and options of nfs(5).
// With version 3 a client's locks are only its own.
func (n *NFS) Mount(version string, options ...string) *NFSClient {
	n.t.Helper()
	number := len(n.clients) + 1
	server, client := fmt.Sprintf("10.0.%d.1", number), fmt.Sprintf("10.0.%d.2", number)
	c := &NFSClient{
		Path: filepath.Join(TempDir(n.t), "nfs"), t: n.t, machine: newMachine(n.t, 0),
		source: server + ":/", options: "hard,vers=" + version + ",addr=" + server + ",clientaddr=" + client,
	}
	if version == "3" {
		c.source, c.options = server+":/srv", "hard,vers=3,nolock,proto=tcp,mountproto=tcp,addr="+server
	}
	for _, option := range options {
		c.options += "," + option
	}
	const link = "ip address add $1/24 dev $0 && ip link set $0 up"
	n.server.run("sh", "-c", "ip link add $0 type veth peer name eth0 netns $2 && "+link,
		fmt.Sprint("client", number), server, strconv.Itoa(c.machine.thread))
	c.machine.run("sh", "-c", link, "eth0", client)
	Must(n.t, errors.Join(os.Chmod(filepath.Dir(c.Path), 0o755), os.Mkdir(c.Path, 0o755))) // for any user
	c.Mount()
	n.clients = append(n.clients, c)
	return c
}

// Hang makes the server silent to all its clients, until Resume.
func (n *NFS) Hang() {
	n.t.Helper()
	for _, c := range n.clients {
		c.Hang()
	}
}

// Resume ends Hang. A test that may fail in between defers it, or its cleanups would wait for the server.
func (n *NFS) Resume() {
	n.t.Helper()
	for _, c := range n.clients {
		c.Resume()
	}
}

// Hang drops all that this client sends.
func (c *NFSClient) Hang() {
	c.t.Helper()
	c.machine.run("tc", "qdisc", "replace", "dev", "eth0", "root", "pfifo", "limit", "0")
}

// Resume ends Hang, if there is one.
func (c *NFSClient) Resume() {
	c.t.Helper()
	c.machine.run("tc", "qdisc", "replace", "dev", "eth0", "root", "pfifo", "limit", "1000")
}

// Mount mounts the export again after Unmount.
func (c *NFSClient) Mount() {
	c.t.Helper()
	Eventually(c.t, func() error { // mountd may be starting yet
		return c.machine.try(func() error { return unix.Mount(c.source, c.Path, "nfs", 0, c.options) })
	})
}

// Unmount leaves an empty folder at Path, even if the mount is in use.
func (c *NFSClient) Unmount() {
	c.t.Helper()
	Must(c.t, unix.Unmount(c.Path, unix.MNT_DETACH))
}

// machine is a thread with a network and a host name of its own, which the programs that it starts inherit.
type machine struct {
	t      testing.TB
	thread int
	work   chan func()
}

var machines atomic.Int32

func newMachine(t testing.TB, namespaces int) *machine {
	t.Helper()
	m := &machine{t: t, work: make(chan func())}
	go m.loop()
	t.Cleanup(func() { close(m.work) })
	m.do(func() error {
		m.thread = unix.Gettid()
		if err := unix.Unshare(unix.CLONE_NEWNET | unix.CLONE_NEWUTS | namespaces); err != nil {
			return err
		}
		return unix.Sethostname(fmt.Append(nil, "machine", machines.Add(1))) // NFS 4 tells clients apart by it
	})
	m.run("ip", "link", "set", "lo", "up")
	return m
}

func (m *machine) loop() {
	runtime.LockOSThread() // for good, so that the thread ends with this goroutine
	if unix.Gettid() == unix.Getpid() {
		// /proc/self shows the main thread's namespaces. While that is held here, another thread is chosen.
		defer runtime.UnlockOSThread()
		go m.loop()
		done := make(chan struct{})
		m.work <- func() { close(done) }
		<-done
		return
	}
	for work := range m.work {
		work()
	}
}

func (m *machine) try(work func() error) error {
	done := make(chan error)
	m.work <- func() { done <- work() }
	return <-done
}

func (m *machine) do(work func() error) {
	m.t.Helper()
	Must(m.t, m.try(work))
}

func (m *machine) run(program string, args ...string) {
	m.t.Helper()
	m.do(func() error {
		if output, err := exec.CommandContext(context.Background(), program, args...).CombinedOutput(); err != nil {
			return fmt.Errorf("%s %q: %w\n%s", program, args, err, output)
		}
		return nil
	})
}

// serve runs a program until the test ends, and waits until it has made a file if that is named.
func (m *machine) serve(file, program string, args ...string) {
	m.t.Helper()
	cmd := exec.CommandContext(context.Background(), program, args...)
	var log bytes.Buffer
	cmd.Stderr = &log
	m.do(cmd.Start)
	m.t.Cleanup(func() {
		if _, _ = cmd.Process.Kill(), cmd.Wait(); m.t.Failed() {
			m.t.Logf("%s: %.200q", filepath.Base(program), &log)
		}
	})
	if file != "" {
		Eventually(m.t, func() error { return m.try(func() error { return unix.Access(file, unix.F_OK) }) })
	}
}
