package capture

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/engine/catalog"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/host/pause"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/pkg/tree/stream"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	fencePoll = 50 * time.Millisecond
	// While a move waits, it catches up again after this long, or after as long as its last pass took.
	catchUpEvery = 10 * time.Second
	// A search of every process's mounts is repeated no sooner than this.
	searchEvery = 500 * time.Millisecond
)

// Stage is how far the source of a move has come.
type Stage string

// The stages, in their order.
const (
	Copying   Stage = "copying"
	Verifying Stage = "verifying"
	CaughtUp  Stage = "caught-up" // and waiting until the volume is fenced and has no writer
	LastPass  Stage = "last-pass"
)

// Watcher hears how a move goes. Its functions may be nil.
type Watcher struct {
	Progress func(bytes int64) // of the first pass, from several goroutines
	Stage    func(Stage)
	// Holder hears what still uses the volume once the driver's mounts are gone, or "".
	Holder func(string)
	// PodsStopped reports whether every pod that had the volume before its fence has ended.
	PodsStopped func() bool
}

// SendOnce streams content that nothing should be writing to, in one pass.
func SendOnce(ctx context.Context, from tree.Place, conn io.ReadWriteCloser, snapshot bool) error {
	mode := mirror.Idle
	if snapshot {
		mode = mirror.Held
	}
	send := stream.NewSender(from, conn, mirror.Options{})
	defer send.Close()
	return finishStream(ctx, send, mode, func() error { return nil })
}

// finishStream makes a last pass, and ends the stream well only if that was exact and check agrees.
func finishStream(ctx context.Context, send *stream.Sender, mode mirror.Mode, check func() error) error {
	result, err := send.Pass(ctx, mode)
	if err != nil {
		return err
	}
	if err = check(); err == nil && !result.Exact {
		err = ErrOutsideWriter
	}
	if err != nil {
		send.Fail(ctx, err)
		return err
	}
	return send.Finish(ctx)
}

// SendMove is the sending side of a move, as engine.Engine.SendMove describes it.
func (c *Capturer) SendMove(ctx context.Context, id volume.ID, conn io.ReadWriteCloser, watcher Watcher) error {
	began := false
	o, err := c.Pin(ctx, catalog.Source{ID: id})
	if err == nil {
		defer o.Unpin()
		err = o.open(ctx, func(ctx context.Context, o opened) error {
			began = true
			m := &mover{opened: o, watcher: watcher}
			m.send = stream.NewSender(o.from, conn, mirror.Options{Progress: m.noteCopied, MmapTimes: o.stamping()})
			defer m.send.Close()
			return m.run(ctx)
		})
	}
	if err != nil && !began {
		stream.Refuse(ctx, conn, err)
	}
	return err
}

type mover struct {
	opened
	send     *stream.Sender
	watcher  Watcher
	stage    Stage
	searched time.Time // for mounts in other namespaces
}

func (m *mover) noteCopied(bytes int64) {
	if m.stage == Copying && m.watcher.Progress != nil {
		m.watcher.Progress(bytes)
	}
}

func (m *mover) enter(stage Stage) {
	if m.stage != stage && m.watcher.Stage != nil {
		m.watcher.Stage(stage)
	}
	m.stage = stage
}

func (m *mover) run(ctx context.Context) error {
	fenced, err := m.catchUp(ctx)
	if err != nil {
		return err
	}
	m.enter(LastPass)
	if err := m.backend.Flush(m.data); err != nil {
		return err
	}
	return finishStream(ctx, m.send, mirror.Held, func() error {
		// Each change of state replaces the record in memory.
		if now, err := m.Store.Get(fenced.ID, catalog.Any); err != nil || now != fenced {
			return volume.ErrRefused.Errorf("volume %s was put back in service", fenced.ID)
		}
		return m.checkSize()
	})
}

// catchUp gives the volume once it is fenced and has no writer. A resumed move may find it so before any pass.
func (m *mover) catchUp(ctx context.Context) (*volume.Volume, error) {
	type step struct {
		stage Stage
		mode  mirror.Mode
	}
	steps := []step{{Copying, mirror.Live}, {Verifying, mirror.Thorough}, {Verifying, mirror.Live}}
	for due := time.Now(); ; {
		now, err := m.Store.Get(m.Volume.ID, catalog.Any)
		if err != nil {
			return nil, err
		}
		if err := m.checkSize(); err != nil { // early, so that the copy starts again while the pod still runs
			m.send.Fail(ctx, err)
			return nil, err
		}
		if now.State == volume.Fenced {
			if stopped, err := m.writersStopped(ctx); err != nil || stopped {
				return now, err
			}
		}
		if len(steps) == 0 {
			m.enter(CaughtUp)
			if time.Now().Before(due) {
				if err := m.send.Wait(ctx, fencePoll); err != nil {
					return nil, err
				}
				continue
			}
			steps = []step{{CaughtUp, mirror.Live}}
		}
		m.enter(steps[0].stage)
		start := time.Now()
		if err := m.backend.Flush(m.data); err != nil {
			return nil, err
		}
		if _, err := m.send.Pass(ctx, steps[0].mode); err != nil {
			return nil, err
		}
		steps, due = steps[1:], time.Now().Add(max(catchUpEvery, time.Since(start)))
	}
}

// writersStopped reports whether a fenced volume has no writer left, and can get none.
func (m *mover) writersStopped(ctx context.Context) (bool, error) {
	if users, err := m.users(); err != nil || len(users) > 0 {
		return false, err
	}
	// A pod from before an adoption gets past the fence: its next container mounts the directory without the driver.
	if m.Volume.Adopted && m.watcher.PodsStopped != nil && !m.watcher.PodsStopped() {
		return false, nil
	}
	if time.Since(m.searched) < searchEvery {
		return false, nil
	}
	holder, err := m.holder(ctx)
	m.searched = time.Now()
	if m.watcher.Holder != nil {
		m.watcher.Holder(holder)
	}
	return holder == "" && err == nil, err
}

// holder describes a user that the driver's own mounts do not show, such as a container that has outlived its pod.
func (o opened) holder(ctx context.Context) (string, error) {
	if o.Volume.Block {
		return o.deviceHolder(ctx)
	}
	match, err := o.mounts()
	if err != nil {
		return "", err
	}
	pid, point, err := o.capturer.Host.FindMount(match)
	if pid != "" {
		return fmt.Sprintf("process %s has it mounted at %q", pid, point), nil
	}
	if err != nil || o.file {
		return "", err
	}
	// The host's processes, and pods with a hostPath above the directory, need no mount of it.
	pid, file, err := o.from.Dir.FindWriter()
	if pid == "" {
		return "", err
	}
	return fmt.Sprintf("process %s has %q open for writing", pid, file), nil
}

func (o opened) mounts() (linux.MountMatch, error) {
	if o.file {
		root, err := o.from.Dir.Stat("")
		return linux.MountsOfDevice(root.Device), err
	}
	binds, err := o.from.Dir.Binds()
	if err != nil || !o.Volume.OwnFilesystem {
		return binds, err
	}
	return o.capturer.Host.ExceptHostMounts(binds, pause.IsPodMount)
}

// deviceHolder detaches a raw device, which the kernel does only once nothing has it open.
func (o opened) deviceHolder(ctx context.Context) (string, error) {
	unlock, err := o.lock(ctx)
	if err != nil {
		return "", err
	}
	defer unlock()
	if err = o.backend.Release(o.data); errors.Is(err, volume.ErrRefused) {
		return err.Error(), nil
	}
	return "", err
}
