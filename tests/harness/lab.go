package harness

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"sync"
	"syscall"
)

// lab drives tests/lab/cluster.
type lab struct {
	script, name, dir string

	// Changes share this lock and close takes it, so that nothing boots while the lab goes down.
	changes sync.RWMutex
	closed  bool
	down    func() error // nil for a lab that stays up

	peerLoad sync.Once
	peerErr  error

	postgresLoad sync.Once
	postgresErr  error
}

func startLab(repo string) (*lab, error) {
	l := &lab{script: filepath.Join(repo, "tests/lab/cluster"), name: cmp.Or(os.Getenv("LAB_NAME"), "e2e")}
	l.dir = cmp.Or(os.Getenv("LAB_DIR"), "/tmp/"+l.name+"-cluster")
	if runtime.GOOS != "linux" {
		return nil, fmt.Errorf("%w: the lab needs Linux; set E2E_KUBECONFIG to use another cluster", ErrUnavailable)
	}
	if _, err := l.change("check"); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrUnavailable, err)
	}
	keep := os.Getenv("E2E_KEEP_LAB") != ""
	if _, err := os.Stat(l.dir); err == nil {
		if keep {
			return l, nil
		}
		return nil, fmt.Errorf("a lab is already in %s: set E2E_KEEP_LAB=1 to use it, "+
			"or run LAB_NAME=%s tests/lab/cluster down", l.dir, l.name)
	}
	if !keep {
		if err := l.endWithProcess(); err != nil {
			return nil, err
		}
	}
	if _, err := l.change("up"); err != nil {
		return nil, errors.Join(err, l.close())
	}
	return l, nil
}

// endWithProcess leaves a shell waiting on a pipe to take the lab down. The pipe also closes when
// this process panics, times out or is killed, which no deferred call would see.
func (l *lab) endWithProcess() error {
	var log bytes.Buffer
	janitor := exec.Command("setsid", "sh", "-c", `trap '' PIPE; read -r _; exec "$0" down`, l.script)
	janitor.Env, janitor.Stderr = l.environment(), &log
	pipe, err := janitor.StdinPipe()
	if err != nil {
		return err
	}
	if err := janitor.Start(); err != nil {
		return err
	}
	l.down = sync.OnceValue(func() error {
		if err := errors.Join(pipe.Close(), janitor.Wait()); err != nil {
			return fmt.Errorf("take the lab down: %w: %s", err, &log)
		}
		return nil
	})

	interrupts := make(chan os.Signal, 1)
	signal.Notify(interrupts, os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	go func() {
		<-interrupts
		signal.Ignore(syscall.SIGPIPE) // whatever read our output may have been interrupted too
		_, _ = io.WriteString(os.Stderr, "interrupted: taking the lab down\n")
		if err := l.close(); err != nil {
			fmt.Fprintln(os.Stderr, err)
		}
		os.Exit(130)
	}()
	return nil
}

func (l *lab) close() error {
	l.changes.Lock()
	defer l.changes.Unlock()
	l.closed = true
	if l.down == nil {
		return nil
	}
	return l.down()
}

// change runs one of the script's verbs to its end.
func (l *lab) change(args ...string) (string, error) {
	l.changes.RLock()
	defer l.changes.RUnlock()
	if l.closed {
		return "", errors.New("the lab is closed")
	}
	cmd := exec.Command(l.script, args...)
	cmd.Env = l.environment()
	return output(cmd)
}

func (l *lab) environment() []string {
	return append(os.Environ(), "LAB_NAME="+l.name, "LAB_DIR="+l.dir)
}

// The lab's network has no route to a proxy.
func noProxy(*http.Request) (*url.URL, error) { return nil, nil }
