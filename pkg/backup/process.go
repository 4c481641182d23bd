package backup

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"sync"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
)

// A worker has this long to give up an order, and then to remove its locks and end.
const stopTimeout = 10 * time.Second

// process is the parent's end of a worker.
type process struct {
	command  *exec.Cmd
	input    io.WriteCloser
	outcomes chan outcome // closed once the worker has ended
	sending  sync.Mutex
}

func (c Client) start(members []Member) (_ *process, err error) {
	p := &process{
		command:  &exec.Cmd{Path: "/proc/self/exe", Args: []string{workerName}, Stderr: os.Stderr},
		outcomes: make(chan outcome, 1),
	}
	hand := func(dir *linux.Dir) (fd int) {
		if dir == nil || err != nil {
			return 0
		}
		if fd, err = tree.OpenDir(dir.Fd(), "."); err != nil {
			err = fmt.Errorf("open %s: %w", dir.Path(""), err)
			return 0
		}
		p.command.ExtraFiles = append(p.command.ExtraFiles, os.NewFile(uintptr(fd), dir.Path("")))
		return 2 + len(p.command.ExtraFiles)
	}
	j := job{Client: c}
	for _, m := range members {
		j.Members = append(j.Members, jobMember{m, hand(m.History), hand(m.Place.Dir), m.Place.Name})
	}
	defer func() {
		for _, file := range p.command.ExtraFiles {
			file.Close()
		}
	}()
	if err != nil {
		return nil, err
	}
	input, inErr := p.command.StdinPipe()
	output, outErr := p.command.StdoutPipe()
	if err = errors.Join(inErr, outErr); err == nil {
		err = p.command.Start()
	}
	if err != nil {
		return nil, fmt.Errorf("the process for the work cannot start: %w", err)
	}
	p.input = input
	go p.listen(output, c.Progress, members)
	p.send(j)
	return p, nil
}

// send has no result: if the worker is gone, its output has ended too.
func (p *process) send(message any) {
	p.sending.Lock()
	defer p.sending.Unlock()
	_ = json.NewEncoder(p.input).Encode(message)
}

func (p *process) listen(output io.Reader, progress func(Progress), members []Member) {
	defer close(p.outcomes)
	for reports := json.NewDecoder(output); ; {
		var r report
		switch {
		case reports.Decode(&r) != nil:
			_, _ = p.command.Process.Kill(), p.command.Wait()
			return
		case r.Outcome != nil:
			p.outcomes <- *r.Outcome
		case r.Room != nil:
			var refusal error
			if reserve := members[r.Room.Member].Reserve; reserve != nil {
				refusal = reserve(r.Room.Bytes, r.Room.Shared)
			}
			p.send(order{Verb: answerRoom, Refusal: failureOf(refusal)})
		case progress != nil:
			progress(*r.Progress)
		}
	}
}

// call carries out an order. If ctx ends first the worker gives that up, and can then take another.
func (p *process) call(ctx context.Context, o order) (outcome, error) {
	p.send(o)
	var done outcome
	var alive bool
	select {
	case done, alive = <-p.outcomes:
	case <-ctx.Done():
		p.send(order{Verb: abort})
		select {
		case <-p.outcomes:
		case <-time.After(stopTimeout):
			p.kill()
		}
		return outcome{}, context.Cause(ctx)
	}
	if !alive {
		return done, fmt.Errorf("the process for the work has ended (%v). If it ran out of memory, "+
			"raise the driver's limit", p.command.ProcessState)
	}
	return done, done.Failure.asError()
}

// kill does not wait for long: a process that waits for a file server may outlast any signal.
func (p *process) kill() {
	_ = p.command.Process.Kill()
	p.awaitEnd(time.Second)
}

func (p *process) awaitEnd(limit time.Duration) (ended bool) {
	for timeout := time.After(limit); ; {
		select {
		case _, alive := <-p.outcomes:
			if !alive {
				return true
			}
		case <-timeout:
			return false
		}
	}
}

func (p *process) stop() {
	if p.input.Close(); !p.awaitEnd(stopTimeout) {
		p.kill()
	}
}
