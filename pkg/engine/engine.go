// Package engine runs the life of volumes on one node, with a file for each verb.
// It knows neither gRPC nor Kubernetes nor any concrete backend, and its errors carry a volume.Kind.
//
// Its subpackages never import it. Each imports only earlier ones: task, catalog, space, pool, then capture and mount.
//
// A draft is the data of a volume or snapshot that is not yet at its path. The states of a record are:
//
//	create   Creating -> Placing (if it was filled) -> Ready
//	move in  Creating -> Incoming -> Placing -> Arrived -> Ready
//	move out Ready <-> Fenced
//	standby  Creating -> Placing -> Standby <-> Arrived -> Ready
//	replace  the volume stays Ready, with a Swap; its draft goes Creating -> Deleting, as the record of the old data
//	delete   any whole state -> Deleting, in the trash -> Purging (if it was kept there) -> gone
//
// Lock order:
//
//  1. task.Locks: a target, a volume, then a directory and the volume that had it, or the source of a copy,
//     or a standby's own.
//     Only copies and background work wait for these without a limit.
//  2. pool: a slot, then the opening of a disk.
//  3. space: a grant, then a filesystem's allocating, placing and limiting.
//  4. catalog: parents, then the entries, then the queue of clean-ups.
//
// Any other mutex guards one structure, and none of these is taken under it. A retained store is a reference, not a
// lock: only the closing of a disk waits for it.
package engine

import (
	"cmp"
	"context"
	"errors"
	"sync"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/config"
	"github.com/localpath-csi/localpath-csi/pkg/engine/capture"
	"github.com/localpath-csi/localpath-csi/pkg/engine/catalog"
	"github.com/localpath-csi/localpath-csi/pkg/engine/mount"
	"github.com/localpath-csi/localpath-csi/pkg/engine/pool"
	"github.com/localpath-csi/localpath-csi/pkg/engine/task"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/host/pause"
	"github.com/localpath-csi/localpath-csi/pkg/nodestate"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// These types of the engine's parts appear in its calls.
type (
	Source         = catalog.Source
	UnfitError     = pool.UnfitError
	MoveStage      = capture.Stage
	MoveWatcher    = capture.Watcher
	FSGroup        = mount.FSGroup
	PodCluster     = mount.PodCluster
	SELinuxCluster = mount.SELinuxCluster
)

// Options set up an Engine.
type Options struct {
	Node     string
	Backends backend.Set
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
	// NodeRunning, if set, reports whether a node is up, so that its disk is not taken while its driver restarts.
	NodeRunning func(name string) bool
	Cluster     Cluster  // nil without Kubernetes
	Restorer    Restorer // nil if claims have no backups
	Peers       Peers    // nil if no other node can be reached
	// Command is how a user runs one of the driver's subcommands for this node. Messages quote it.
	Command func(args ...string) string

	hook linux.Hook
}

// Engine serves one node's disks. It is safe for concurrent use.
type Engine struct {
	options  Options
	host     *linux.Dir
	state    *nodestate.State
	locks    task.Locks
	jobs     *task.Jobs[Volume]
	pool     *pool.Pool
	captures *capture.Capturer
	labels   *mount.Labeler

	capturing sync.Map // of *runningCapture
	replacing sync.Map // a volume's id to its *staged
	memories  sync.Map // a volume's id to the *roundMemory of its standby

	ctx        context.Context // ends at Close
	stop       context.CancelFunc
	background sync.WaitGroup
}

// Open opens the node's disks and finishes or undoes what was under way on them.
// A disk that cannot be opened is offline until it can. Open fails only if other drivers hold every disk.
func Open(options Options) (_ *Engine, err error) {
	if len(options.Backends) == 0 {
		return nil, errors.New("the engine has no backends")
	}
	e := &Engine{options: options}
	if e.host, err = linux.OpenDir(cmp.Or(options.HostRoot, "/"), options.hook); err != nil {
		return nil, err
	}
	if e.state, err = nodestate.Open(options.StateDir, options.hook); err != nil {
		e.host.Close()
		return nil, err
	}
	// Pods that a killed driver left frozen come before all else.
	pauser, err := pause.Open(e.host, options.StateDir)
	if err != nil {
		e.state.Close()
		e.host.Close()
		return nil, err
	}
	e.ctx, e.stop = context.WithCancel(context.Background())
	e.jobs = task.NewJobs[Volume](e.ctx)
	e.pool = pool.New(pool.Options{
		Node: catalog.Node{Name: options.Node, Command: options.Command, Backends: options.Backends, State: e.state},
		Host: e.host, StateMemory: e.stateMemory(), MemoryDisks: options.MemoryDisks, Unfit: options.Unfit,
		KeepFreePercent: options.KeepFreePercent, NodeRunning: options.NodeRunning, Recover: e.recoverDisk,
	})
	e.captures = &capture.Capturer{Pool: e.pool, Locks: &e.locks, Pauser: pauser, Host: e.host}
	e.labels = &mount.Labeler{Pool: e.pool, Locks: &e.locks, State: e.state, Background: &e.background}
	e.labels.Cluster, _ = options.Cluster.(SELinuxCluster)
	if err := e.pool.Start(options.Config); err != nil {
		e.Close()
		return nil, err
	}
	e.background.Go(func() { e.pool.Watch(e.ctx) })
	e.background.Go(func() { e.measureDisks(smallShare, false) })
	e.background.Go(func() { e.measureDisks(largeShare, true) })
	e.background.Go(func() { e.labels.Watch(e.ctx) })
	e.background.Go(func() {
		for e.settleSwaps(); task.Sleep(e.ctx, trimSparesEvery); e.settleSwaps() {
			e.trimSpares()
		}
	})
	return e, nil
}

// stateMemory names what keeps the state folder in memory, if someone chose that folder.
func (e *Engine) stateMemory() string {
	memory := e.state.Memory()
	if memory == "" || !e.options.StateDirIsDefault {
		return memory
	}
	klog.InfoS("The state folder is in memory, so after a reboot an unmounted disk would pass for a new one: "+
		"set --state-dir", "folder", e.options.StateDir)
	return ""
}

// Close waits for running calls and releases the disks. Mounts stay, so pods notice nothing.
// If a disk hangs, it leaves the rest to the end of the process.
func (e *Engine) Close() {
	e.pool.UnlessHung(func() {
		e.stop()
		e.jobs.Wait()
		e.background.Wait()
		e.storeMemories()
		e.pool.Close()
		e.captures.Pauser.Close()
		e.state.Close()
		e.host.Close()
	})
}

// Configure says which paths get new volumes. Any other disk that the node remembers is served until it is empty.
func (e *Engine) Configure(c *config.Config) { e.pool.Configure(c) }

// AcceptDisk takes whatever is at an offline disk's path as the disk from now on.
// The volumes of a disk so replaced count as gone, and their deletion succeeds.
func (e *Engine) AcceptDisk(diskPath string) error { return e.pool.Accept(diskPath) }

// change runs call with the volume locked and its disk held open.
func (e *Engine) change(id volume.ID, filter catalog.Filter, call func(*pool.Store, *volume.Volume) error) error {
	return e.locked(id, e.locks.Try, func(s *pool.Store) error {
		if err := e.checkNoRounds(id); err != nil {
			return err
		}
		v, err := s.Get(id, filter)
		if err == nil {
			err = checkNoSwap(v)
		}
		if err != nil {
			return err
		}
		return call(s, v)
	})
}

type lockFunc func(task.Kind, string) (unlock func(), err error)

// locked is change for a call that finds the volume itself, or locks it in another way.
func (e *Engine) locked(id volume.ID, lock lockFunc, call func(*pool.Store) error) error {
	s, err := e.pool.Acquire(id)
	if err != nil {
		return err
	}
	defer s.Release()
	unlock, err := lock(task.Volume, id.Key())
	if err != nil {
		return err
	}
	defer unlock()
	return call(s)
}

// changeInBackground is change for a clean-up. It does nothing if a call has removed the volume meanwhile.
// It locks with TryUpdate, so that a call which comes meanwhile waits briefly, and does not fail as busy.
func (e *Engine) changeInBackground(s *pool.Store, id volume.ID, call func(*pool.Store, *volume.Volume) error) error {
	unlock, err := e.locks.TryUpdate(task.Volume, id.Key())
	if err != nil {
		return err
	}
	defer unlock()
	v, err := s.Lookup(id.Key())
	if err != nil || v == nil || v.ID != id {
		return err
	}
	return call(s, v)
}
