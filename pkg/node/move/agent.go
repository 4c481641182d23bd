// Package move is a node's part in moves. It reads VolumeMoves, acts on its own volumes, and reports in its
// LocalPathNode.
//
// Each volume has one worker, a sender on the source and a receiver on the destination, which reads the moves afresh
// before each step. A "leftover" is a copy that no active move names; its worker then goes by the PV.
//
// Locks are taken in this order: offer.mu, Agent.mu, reports.mu.
package move

import (
	"context"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
	"github.com/localpath-csi/localpath-csi/pkg/kube/workers"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	apiTimeout     = 10 * time.Second
	resyncInterval = 10 * time.Second // a change of a move is noticed at once
)

// Engine is the part of the engine that moves volumes.
type Engine interface {
	Describe(engine.Source) (engine.Volume, error)
	SendMove(context.Context, volume.ID, io.ReadWriteCloser, engine.MoveWatcher) error
	Fence(volume.ID) error
	Unfence(volume.ID) error
	CreateIncoming(context.Context, engine.IncomingRequest) (engine.Volume, error)
	Receive(context.Context, volume.ID, io.ReadWriteCloser) error
	Activate(volume.ID) error
	DeleteIncoming(volume.ID) error
	TrashAsSpare(volume.ID) error
	TrashReverted(volume.ID) error
	Moving() []engine.Volume
	MovedIn() []engine.Volume
}

// Peers calls the methods of these names on another node's Agent.
type Peers interface {
	Describe(ctx context.Context, node string, request nodeapi.MoveRequest) (nodeapi.MoveSource, error)
	Send(ctx context.Context, node string, request nodeapi.MoveRequest) (io.ReadWriteCloser, error)
	InService(ctx context.Context, node string, id volume.ID) (bool, error)
	// NodeName undoes volume.TopologyValue.
	NodeName(ctx context.Context, value string) (string, error)
}

// Options are what an Agent works with.
type Options struct {
	Node    string
	Engine  Engine
	Peers   Peers
	Store   movestore.Store
	Swaps   pvswap.Store
	Volumes pvinfo.Reader
	// Publish changes the node's status.
	Publish func(change func(*v1alpha1.LocalPathNodeStatus))
	// Warn raises one event for a volume.
	Warn func(ctx context.Context, id volume.ID, message string) error

	Failovers Failovers
}

// Agent serves the moves of one node.
type Agent struct {
	Options
	senders   *workers.Pool[volume.ID]
	receivers *workers.Pool[string] // by VolumeMove.Key
	reports   *reports

	mu     sync.Mutex
	active map[string]*activeMove // by name
	offers map[volume.ID]*offer
}

// activeMove is what a move last asked of this node.
type activeMove struct {
	id          string
	phase       v1alpha1.MovePhase
	limit       *rateLimit
	podsStopped atomic.Bool
	volumes     []v1alpha1.MoveVolume
	holds       map[volume.ID]*drainHold
}

// New makes an Agent, which must be run.
func New(options Options) *Agent {
	a := &Agent{
		Options: options, reports: &reports{publish: options.Publish, byKey: map[string]v1alpha1.MoveReport{}},
		active: map[string]*activeMove{}, offers: map[volume.ID]*offer{},
	}
	a.senders = workers.New(func(id volume.ID) workers.Worker { return &sender{Agent: a, id: id} })
	a.receivers = workers.New(func(key string) workers.Worker { return &receiver{Agent: a, key: key} })
	return a
}

// MoveChanged takes a move that is new or has changed.
func (a *Agent) MoveChanged(m *v1alpha1.VolumeMove) {
	if m.Status.From != a.Node && m.Spec.To != a.Node || !a.track(m) {
		return
	}
	for _, v := range m.Status.Volumes {
		if m.Status.From == a.Node {
			a.senders.Wake(v.Source)
		} else {
			a.receivers.Wake(m.Key(v))
		}
	}
}

// track applies a move's rate, and reports whether its phase is news.
func (a *Agent) track(m *v1alpha1.VolumeMove) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !m.Status.Active() {
		_, known := a.active[m.Name]
		delete(a.active, m.Name)
		return known
	}
	known := a.activeMove(m)
	known.limit.follow(m)
	known.podsStopped.Store(m.Status.PodsStopped)
	news := known.phase != m.Status.Phase
	known.phase, known.volumes = m.Status.Phase, m.Status.Volumes
	return news
}

// activeMove needs a.mu.
func (a *Agent) activeMove(m *v1alpha1.VolumeMove) *activeMove {
	if known := a.active[m.Name]; known == nil || known.id != m.ID() {
		a.active[m.Name] = &activeMove{id: m.ID(), limit: newRateLimit(), holds: map[volume.ID]*drainHold{}}
		a.active[m.Name].limit.follow(m)
	}
	return a.active[m.Name]
}

// Run does the work until ctx ends. It also looks after the moving volumes that no move has brought up.
func (a *Agent) Run(ctx context.Context) {
	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() { a.senders.Run(ctx) })
	running.Go(func() { a.receivers.Run(ctx) })
	running.Go(func() { a.reports.run(ctx) })
	var checked map[volume.ID]bool
	wait.UntilWithContext(ctx, func(context.Context) {
		// A move may have been reverted while this node was away with its copy in service. One look tells.
		movedIn := map[volume.ID]bool{}
		for _, v := range a.Engine.MovedIn() {
			movedIn[v.ID] = true
			if !checked[v.ID] {
				a.receivers.Ensure(v.Move)
			}
		}
		checked = movedIn
		for _, v := range a.Engine.Moving() {
			if v.State == volume.Fenced {
				a.senders.Ensure(v.ID)
			} else {
				a.receivers.Ensure(v.Move)
			}
		}
	}, resyncInterval)
}

// findActive finds the active move with a volume that matches. It gives nil and no error only if there is surely none.
func (a *Agent) findActive(
	ctx context.Context, matches func(*v1alpha1.VolumeMove, v1alpha1.MoveVolume) bool,
) (*v1alpha1.VolumeMove, v1alpha1.MoveVolume, error) {
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	moves, err := a.Store.All(ctx)
	for i := range moves {
		for _, v := range moves[i].Status.Volumes {
			if moves[i].Status.Active() && matches(&moves[i], v) {
				return &moves[i], v, nil
			}
		}
	}
	return nil, v1alpha1.MoveVolume{}, err
}

// find gives the volume of a list that matches.
func find(volumes []engine.Volume, matches func(*volume.Volume) bool) (found engine.Volume, exists bool) {
	for _, v := range volumes {
		if matches(v.Volume) {
			return v, true
		}
	}
	return found, false
}
