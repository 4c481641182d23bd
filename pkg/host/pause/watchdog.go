package pause

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"syscall"
	"time"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/host/cgroup"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
)

const (
	// watchdogName is the first argument under which this program is a watchdog.
	watchdogName = "localpath-csi-watchdog"
	// watchdogMargin lets a driver that is only slow end its pause itself.
	watchdogMargin      = time.Second
	watchdogThawTimeout = time.Minute
)

// init makes every program that links this package able to act as its own watchdog and deadman.
func init() {
	if len(os.Args) != 2 {
		return
	}
	run := map[string]func(string) error{watchdogName: runWatchdog, deadmanName: runDeadman}[os.Args[0]]
	if run == nil {
		return
	}
	if run(os.Args[1]) != nil {
		os.Exit(1)
	}
	os.Exit(0)
}

// A watchdog is a process that lives for one pause, and ends it if the driver dies or hangs. To outlive the driver's
// container it leaves that container's cgroups. It cannot leave a PID namespace, so the pod needs hostPID.
type watchdog struct {
	process *exec.Cmd
	// orders is the watchdog's standard input, which the kernel closes when the driver dies.
	orders io.Writer
}

type watchOrder struct {
	Frozen  note
	Timeout time.Duration
}

// startWatchdog returns once the watchdog is running, outside the driver's cgroups.
func startWatchdog(host *linux.Dir) (*watchdog, error) {
	// It gets no standard error: a runtime waits for that to close before it counts the container as ended.
	process := &exec.Cmd{
		Path: "/proc/self/exe", Args: []string{watchdogName, host.Path("")},
		SysProcAttr: &syscall.SysProcAttr{Setsid: true},
	}
	orders, inErr := process.StdinPipe()
	ready, outErr := process.StdoutPipe()
	if err := errors.Join(inErr, outErr); err != nil {
		return nil, err
	}
	if err := process.Start(); err != nil {
		return nil, err
	}
	w := &watchdog{process: process, orders: orders}
	if err := leaveContainer(host, process.Process.Pid); err != nil {
		klog.ErrorS(err, "If the driver's container is killed during this pause, it lasts until the next start")
	}
	if _, err := ready.Read([]byte{0}); err != nil {
		w.stop()
		return nil, fmt.Errorf("it ended at once (%s)", process.ProcessState)
	}
	return w, nil
}

func leaveContainer(host *linux.Dir, pid int) error {
	if inContainer := host.Path("") != "/"; !inContainer {
		return nil
	}
	return cgroup.MoveToRoot(host, pid, watchdogName)
}

// watch comes just before the freeze.
func (w *watchdog) watch(frozen note, limit time.Duration) error {
	return json.NewEncoder(w.orders).Encode(watchOrder{Frozen: frozen, Timeout: limit + watchdogMargin})
}

func (w *watchdog) stop() { _, _ = w.process.Process.Kill(), w.process.Wait() }

// runWatchdog is the watchdog's main function. It leaves the note to the next driver.
func runWatchdog(hostRoot string) error {
	host, err := linux.OpenDir(hostRoot, nil)
	if err != nil {
		return err
	}
	if _, err := os.Stdout.WriteString("\n"); err != nil {
		return err
	}
	var order watchOrder
	if err := json.NewDecoder(os.Stdin).Decode(&order); err != nil {
		return err
	}
	// A driver that hung may yet wake up and freeze, so the watch goes on after this.
	time.AfterFunc(order.Timeout, func() { _ = order.Frozen.keepThawing(host) })
	_, _ = io.Copy(io.Discard, os.Stdin)
	return order.Frozen.keepThawing(host)
}

func (n note) keepThawing(host *linux.Dir) error {
	for start := time.Now(); ; time.Sleep(thawRetryInterval) {
		if err := n.thaw(host); err == nil || time.Since(start) > watchdogThawTimeout {
			return err
		}
	}
}
