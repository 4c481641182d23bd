// Package daemon runs the real driver on a socket, for tests and benchmarks that need no cluster.
package daemon

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

// Daemon is a driver process with its clients, which each start renews.
type Daemon struct {
	csi.IdentityClient
	csi.ControllerClient
	csi.NodeClient

	Options
	Socket string

	t      testing.TB
	conn   *grpc.ClientConn
	cmd    *exec.Cmd
	exited chan struct{}
}

// Options say how to start a Daemon. Each has a default.
type Options struct {
	Dir     string   // holds the socket, the state and the log
	Disks   []string // default: Dir/disk
	Node    string
	Args    []string
	Program string // default: Binary
}

var built struct {
	once sync.Once
	dir  string
	err  error
}

// Main runs a package's tests and then removes the binary that they built. Call it from TestMain.
func Main(m *testing.M) {
	m.Run()
	if built.dir != "" {
		_ = os.RemoveAll(built.dir)
	}
}

// Binary builds the driver once, with the race detector if the test has it. LOCALPATH_CSI names a ready-made one
// instead.
func Binary(t testing.TB) string {
	t.Helper()
	if ready := os.Getenv("LOCALPATH_CSI"); ready != "" {
		return ready
	}
	built.once.Do(func() {
		if built.dir, built.err = os.MkdirTemp("", "localpath-bin"); built.err != nil {
			return
		}
		build := exec.CommandContext(context.Background(), "go", "build", fmt.Sprint("-race=", raceEnabled),
			"-o", built.dir,
			"github.com/localpath-csi/localpath-csi/cmd/localpath-csi")
		if output, err := build.CombinedOutput(); err != nil {
			built.err = fmt.Errorf("%w\n%s", err, output)
		}
	})
	if built.err != nil {
		t.Fatal("build the driver: ", built.err)
	}
	return filepath.Join(built.dir, "localpath-csi")
}

// Start runs a driver until the test ends, and returns once it serves.
func Start(t testing.TB, options Options) *Daemon {
	t.Helper()
	d := New(t, options)
	d.Restart()
	return d
}

// New prepares a driver without starting it.
func New(t testing.TB, options Options) *Daemon {
	t.Helper()
	if options.Dir == "" {
		options.Dir = testenv.TempDir(t)
	}
	if options.Disks == nil && !slices.Contains(options.Args, "--config") {
		options.Disks = []string{filepath.Join(options.Dir, "disk")}
		options.Args = append([]string{"--keep-free-percent=0"}, options.Args...) // this machine may be nearly full
	}
	if options.Program == "" {
		options.Program = Binary(t)
	}
	if options.Node == "" {
		options.Node = "node1"
	}
	d := &Daemon{Options: options, Socket: filepath.Join(options.Dir, "csi.sock"), t: t}
	t.Cleanup(func() {
		if err := d.Stop(); err != nil {
			t.Errorf("the driver did not stop cleanly: %v", err)
		}
		if log := d.Log(); t.Failed() {
			t.Logf("the driver's log ends:\n%s", log[max(0, len(log)-6000):])
		}
	})
	return d
}

// Restart stops the driver if it runs, and starts it with its present Options.
func (d *Daemon) Restart() {
	d.t.Helper()
	if err := errors.Join(d.Stop(), d.TryStart()); err != nil {
		d.t.Fatal(err)
	}
}

// TryStart starts the driver, and returns an error that holds its log if it exits instead of serving.
func (d *Daemon) TryStart() error {
	d.t.Helper()
	args := []string{"node", "--endpoint", "unix://" + d.Socket, "--node-id", d.Node}
	for _, disk := range d.Disks {
		args = append(args, "--data-dir", disk)
		if testenv.InMemory(d.t, os.TempDir()) {
			args = append(args, "--memory-disk", disk)
		}
	}
	log, err := os.OpenFile(filepath.Join(d.Dir, "log"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer func() { _ = log.Close() }()
	cmd, exited := exec.CommandContext(context.Background(), d.Program, append(args, d.Args...)...), make(chan struct{})
	cmd.Stderr = log
	cmd.Env = append(os.Environ(), "KUBERNETES_SERVICE_HOST=") // tests that run in a pod must leave its cluster alone
	if err := cmd.Start(); err != nil {
		return err
	}
	d.cmd, d.exited = cmd, exited
	go func() {
		_ = cmd.Wait()
		close(exited)
	}()
	return d.connect()
}

func (d *Daemon) connect() (err error) {
	for deadline := time.Now().Add(2 * time.Minute); ; {
		if conn, err := new(net.Dialer).DialContext(context.Background(), "unix", d.Socket); err == nil {
			_ = conn.Close()
			break
		}
		select {
		case <-d.exited:
			d.cmd = nil
			return fmt.Errorf("the driver exited:\n%s", d.Log())
		case <-time.After(2 * time.Millisecond):
		}
		if time.Now().After(deadline) {
			return errors.New("the driver never served its socket")
		}
	}
	if d.conn, err = grpc.NewClient("unix://"+d.Socket,
		grpc.WithTransportCredentials(insecure.NewCredentials())); err != nil {
		return err
	}
	d.IdentityClient, d.ControllerClient, d.NodeClient = csi.NewIdentityClient(d.conn), csi.NewControllerClient(d.conn),
		csi.NewNodeClient(d.conn)
	return nil
}

// Stop sends SIGTERM and waits. It fails unless the driver exits with status 0.
func (d *Daemon) Stop() error {
	if state := d.signal(syscall.SIGTERM); state != nil && !state.Success() {
		return errors.New(state.String())
	}
	return nil
}

// Kill sends SIGKILL and waits.
func (d *Daemon) Kill() { d.signal(syscall.SIGKILL) }

func (d *Daemon) signal(signal syscall.Signal) *os.ProcessState {
	cmd := d.cmd
	if cmd == nil {
		return nil
	}
	_ = cmd.Process.Signal(signal)
	<-d.exited
	if d.conn != nil {
		_ = d.conn.Close()
	}
	d.cmd = nil
	return cmd.ProcessState
}

// Pid is the running driver's process id.
func (d *Daemon) Pid() int { return d.cmd.Process.Pid }

// Log is all that the driver has logged.
func (d *Daemon) Log() string {
	log, _ := os.ReadFile(filepath.Join(d.Dir, "log"))
	return string(log)
}

// Admin runs one of the driver's subcommands against it.
func (d *Daemon) Admin(args ...string) (string, error) {
	output, err := exec.CommandContext(d.t.Context(), Binary(d.t), append(args, "--state-dir", d.Dir)...).
		CombinedOutput()
	return string(output), err
}
