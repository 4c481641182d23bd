// Package engine runs the life of volumes on one node: locks, placement and recovery.
// It knows neither gRPC nor Kubernetes, and its errors carry a volume.Kind.
package engine

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/backend/dir"
	"github.com/localpath-csi/localpath-csi/pkg/backend/image"
	"github.com/localpath-csi/localpath-csi/pkg/backend/quota"
	"github.com/localpath-csi/localpath-csi/pkg/config"
	"github.com/localpath-csi/localpath-csi/pkg/disk"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/host/pause"
	"github.com/localpath-csi/localpath-csi/pkg/nodestate"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const watchInterval = 2 * time.Second

var backends = map[volume.Backend]backend.Backend{
	volume.Dir: dir.Backend{}, volume.Quota: quota.Backend{}, volume.Image: image.Backend{},
}

// Options set up an Engine.
type Options struct {
	Node     string
	Config   *config.Config // until Configure gives another
	HostRoot string         // where this process sees the host's /; empty for its own
	StateDir string
	// StateDirIsDefault says that no one chose StateDir, as in a trial without Kubernetes. It may then lie in memory.
	StateDirIsDefault bool
	// MemoryDisks are paths that may lie in memory, besides those that Config names.
	MemoryDisks []string
	// Unfit, if set, says why no disk of this node is fit for volumes.
	Unfit error
	// KeepFreePercent is the share of each disk that hard volumes may not reserve. If nil, it depends on the disk.
	KeepFreePercent *int64
	// NodeRunning, if set, keeps this node from taking the disk of another that runs while that one's driver restarts.
	NodeRunning func(name string) bool
	Cluster     Cluster // nil without Kubernetes
	Peers       Peers   // nil if no other node can be reached
	// Command is how a user runs one of the driver's subcommands for this node. Messages quote it.
	Command func(args ...string) string

	hook linux.Hook
}

// Engine serves one node's disks. It is safe for concurrent use.
type Engine struct {
	options Options
	host    *linux.Dir
	state   *nodestate.State
	pauser  *pause.Pauser
	busy    busySet
	jobs    jobSet
	labels  labelWatch
	direct  sync.Map // a directRead of a volume that no pod uses, to that volume's id
	config  atomic.Pointer[config.Config]

	stateMemory string // what keeps the state folder in memory

	filesystems sync.Map    // a filesystem's id, to its *roomLocks
	openings    openingLock // one disk is opened at a time, so that no two get one identity

	mu    sync.Mutex
	slots []*slot

	stop       context.CancelFunc
	background sync.WaitGroup
}

// Open opens the node's disks and finishes or undoes what was under way on them.
// A disk that cannot be opened is offline until it can. Open fails only if other drivers hold every disk.
func Open(options Options) (*Engine, error) {
	if options.HostRoot == "" {
		options.HostRoot = "/"
	}
	host, err := linux.OpenDir(options.HostRoot, options.hook)
	if err != nil {
		return nil, err
	}
	state, err := nodestate.Open(options.StateDir, options.hook)
	if err != nil {
		host.Close()
		return nil, err
	}
	// Pods that a killed driver left frozen come before all else.
	pauser, err := pause.Open(host, options.StateDir)
	if err != nil {
		state.Close()
		host.Close()
		return nil, err
	}
	ctx, stop := context.WithCancel(context.Background())
	e := &Engine{
		options: options, host: host, state: state, pauser: pauser, stop: stop, jobs: jobSet{
			ctx: ctx, byKey: map[string]*job{},
		},
	}
	e.checkStateFolder()
	if err := e.openDisks(); err != nil {
		e.Close()
		return nil, err
	}
	e.background.Go(func() { e.watchDisks(ctx) })
	e.background.Go(func() { e.measureSmall(ctx) })
	e.background.Go(func() { e.measureLarge(ctx) })
	e.background.Go(func() { e.watchLabels(ctx) })
	return e, nil
}

// Close waits for running calls and releases the disks. Mounts stay, so pods notice nothing.
// If a disk hangs, it leaves the rest to the end of the process.
func (e *Engine) Close() { e.unlessHung(e.close) }

func (e *Engine) close() {
	e.stop()
	e.jobs.wait()
	e.background.Wait()
	for _, slot := range e.allSlots() {
		slot.close()
	}
	e.pauser.Close()
	e.state.Close()
	e.host.Close()
}

func (e *Engine) openDisks() error {
	e.Configure(e.options.Config)
	var held []error
	configured := 0
	for _, slot := range e.allSlots() {
		err := slot.try(slot.start)
		if !slot.describe().configured {
			continue
		}
		configured++
		if cause, ok := errors.AsType[*disk.HeldError](err); ok && !cause.Idle {
			held = append(held, fmt.Errorf("disk %s: %w", slot.path, cause))
		}
	}
	if len(held) < configured {
		return nil
	}
	return errors.Join(held...)
}

// sleep reports false if ctx ended first.
func sleep(ctx context.Context, duration time.Duration) bool {
	timer := time.NewTimer(duration)
	defer timer.Stop()
	select {
	case <-ctx.Done():
		return false
	case <-timer.C:
		return true
	}
}
