package pause

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
)

const (
	// deadmanName is the first argument under which this program is a deadman.
	deadmanName    = "localpath-csi-deadman"
	deadmanTimeout = 5 * time.Second
)

// A deadman is the process that freezes and thaws for permits, as the driver sees it. It outlives the driver's
// container as a watchdog does. Its descriptor 3 is the state folder.
type deadman struct {
	process *exec.Cmd
	// line is its standard input and output.
	line    *os.File
	answers *json.Decoder
	outside bool
}

type deadmanAnswer struct {
	// Busy says that a pod may still be frozen.
	Busy  bool
	Error string
}

// startDeadman returns once a new deadman has taken over from any other.
func startDeadman(host *linux.Dir, stateDir string, pods deadlines) (_ *deadman, answer deadmanAnswer, err error) {
	d, err := spawnDeadman(host, stateDir)
	if err != nil {
		return nil, answer, err
	}
	_ = d.leave(host) // before it ends the last one; the caller tries again, and reports
	if _, err = d.answer(); err != nil {
		d.stop()
		return nil, answer, err
	}
	if answer, err = d.order(pods); err != nil {
		d.abandon() // it may be the only one by now
		return nil, answer, err
	}
	return d, answer, nil
}

func spawnDeadman(host *linux.Dir, stateDir string) (*deadman, error) {
	state, err := os.Open(stateDir)
	if err != nil {
		return nil, err
	}
	defer state.Close()
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, os.NewSyscallError("socketpair", err)
	}
	line, theirs := os.NewFile(uintptr(ends[0]), deadmanName), os.NewFile(uintptr(ends[1]), deadmanName)
	defer theirs.Close()
	process := &exec.Cmd{
		Path: "/proc/self/exe", Args: []string{deadmanName, host.Path("")},
		Stdin: theirs, Stdout: theirs, ExtraFiles: []*os.File{state},
		SysProcAttr: &syscall.SysProcAttr{Setsid: true},
	}
	if err := process.Start(); err != nil {
		return nil, errors.Join(err, line.Close())
	}
	return &deadman{process: process, line: line, answers: json.NewDecoder(line)}, nil
}

func (d *deadman) leave(host *linux.Dir) error {
	if !d.outside {
		if err := leaveContainer(host, d.process.Process.Pid); err != nil {
			return fmt.Errorf("the process that enforces permits cannot leave the driver's container: %w", err)
		}
		d.outside = true
	}
	return nil
}

func (d *deadman) order(pods deadlines) (deadmanAnswer, error) {
	err := errors.Join(d.line.SetWriteDeadline(time.Now().Add(deadmanTimeout)), json.NewEncoder(d.line).Encode(pods))
	if err != nil {
		return deadmanAnswer{}, err
	}
	return d.answer()
}

func (d *deadman) answer() (answer deadmanAnswer, err error) {
	err = errors.Join(d.line.SetReadDeadline(time.Now().Add(deadmanTimeout)), d.answers.Decode(&answer))
	return answer, err
}

func (d *deadman) stop() {
	if d != nil {
		_, _, _ = d.process.Process.Kill(), d.process.Wait(), d.line.Close()
	}
}

// abandon leaves the deadman to itself, as the driver's death would.
func (d *deadman) abandon() {
	if d != nil {
		_, _ = d.line.Close(), d.process.Process.Release()
	}
}

// otherDeadman gives the id of another deadman of the state folder, or 0. Each holds a shared POSIX lock on the folder,
// which needs no file, ends with its holder and names it.
func otherDeadman(state *os.File) (int, error) {
	lock := unix.Flock_t{Type: unix.F_WRLCK}
	if err := unix.FcntlFlock(state.Fd(), unix.F_GETLK, &lock); err != nil || lock.Type == unix.F_UNLCK {
		return 0, os.NewSyscallError("fcntl", err)
	}
	if lock.Pid <= 0 {
		return 0, errors.New("an earlier driver's permits cannot be replaced: the driver's pod needs hostPID")
	}
	return int(lock.Pid), nil
}
