package s3test

import (
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"syscall"
)

// process is one program of a server. It ends with the tests, even if they are killed.
type process struct {
	dir, log string
	command  []string
	sockets  []string // which it makes in /tmp, whatever it is told

	running *os.Process
	ended   chan struct{}
}

func (p *process) start() error {
	log, err := os.Create(filepath.Join(p.dir, p.log))
	if err != nil {
		return err
	}
	defer log.Close()
	command, started, ended := exec.Command(p.command[0], p.command[1:]...), make(chan error), make(chan struct{})
	command.Dir, command.Stdout, command.Stderr = p.dir, log, log
	command.Env = []string{"PATH=" + os.Getenv("PATH"), "HOME=" + p.dir, "WEED_MASTER_VOLUME_GROWTH_COPY_1=1"}
	command.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	go func() {
		defer close(ended)
		runtime.LockOSThread() // the signal comes when the thread that started it ends
		err := command.Start()
		if started <- err; err == nil {
			_ = command.Wait()
		}
	}()
	if err := <-started; err != nil {
		return err
	}
	p.running, p.ended = command.Process, ended
	return nil
}

func (p *process) kill() {
	if p == nil || p.running == nil {
		return
	}
	_ = p.running.Kill()
	<-p.ended
	p.running = nil
	for _, socket := range p.sockets {
		_ = os.Remove(socket)
	}
}

func (p *process) lastWords() []byte {
	text, _ := os.ReadFile(filepath.Join(p.dir, p.log))
	return text[max(0, len(text)-3000):]
}
