// Package move is a node's part in moves. It reads journals, acts on its own volumes, and reports on its own pod.
// Each volume has one goroutine, which reads the journals afresh before each step.
package move

import (
	"context"
	"errors"
	"io"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
	"github.com/localpath-csi/localpath-csi/pkg/kube/workers"
	"github.com/localpath-csi/localpath-csi/pkg/transfer"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	apiTimeout   = 10 * time.Second
	recheck      = 10 * time.Second // a change of a journal is noticed at once
	firstRetry   = 100 * time.Millisecond
	slowestRetry = 3 * time.Second
)

// Engine is the part of the engine that moves volumes.
type Engine interface {
	Describe(engine.Source) (engine.Volume, error)
	SendMove(context.Context, volume.ID, io.ReadWriteCloser, engine.MoveWatcher) error
	Fence(volume.ID) error
	Unfence(volume.ID) error

	Expect(context.Context, engine.Arrival) (engine.Volume, error)
	Receive(context.Context, volume.ID, io.ReadWriteCloser) error
	Activate(volume.ID) error
	Discard(volume.ID) error

	Supersede(volume.ID) error
	Forfeit(volume.ID) error

	Moving() []engine.Volume
	MovedIn() []engine.Volume
}

// Endpoint is the transfer port.
type Endpoint interface {
	Handle(kind string, h transfer.Handler)
	Call(ctx context.Context, node, kind string, request, answer any) (io.ReadWriteCloser, error)
}

// Volumes are the cluster's PVs.
type Volumes interface {
	Get(ctx context.Context, name string) (*corev1.PersistentVolume, error)
	List(ctx context.Context, options metav1.ListOptions) (*corev1.PersistentVolumeList, error)
}

// Options are what an Agent works with.
type Options struct {
	Node     string
	Engine   Engine
	Endpoint Endpoint
	Journals movestore.ConfigMaps
	Volumes  Volumes
	// NodeName undoes volume.TopologyValue.
	NodeName func(ctx context.Context, value string) (string, error)
	// Annotate sets or removes an annotation of the node plugin's pod.
	Annotate func(ctx context.Context, key string, value *string) error
	// Warn raises one event for a volume.
	Warn func(ctx context.Context, id volume.ID, message string) error
}

// Agent serves the moves of one node.
type Agent struct {
	Options
	crew  workers.Crew
	board *board

	mu     sync.Mutex
	orders map[string]*order // of this node's live moves, by name
	offers map[volume.ID]*offer
}

// order is what a journal last asked of this node.
type order struct {
	uid         types.UID // a journal that was made again from its backup has another
	phase       movestore.Phase
	pace        *pace
	podsStopped atomic.Bool
}

// New makes an agent, which answers at the endpoint from now on.
func New(options Options) *Agent {
	a := &Agent{Options: options, board: newBoard(), orders: map[string]*order{}, offers: map[volume.ID]*offer{}}
	a.Endpoint.Handle(describeKind, a.describe)
	a.Endpoint.Handle(sendKind, a.send)
	a.Endpoint.Handle(servesKind, a.answerServes)
	return a
}

// Notice takes a journal that is new or has changed, and has its work done until ctx ends.
func (a *Agent) Notice(ctx context.Context, stored *corev1.ConfigMap) {
	j, err := movestore.Read(stored)
	if err != nil || j.From != a.Node && j.To != a.Node || !a.note(j, stored.UID) {
		return
	}
	for _, e := range j.Volumes {
		if key := movestore.Key(j.Name, e.PV); j.From == a.Node {
			a.crew.Wake(ctx, string(e.Source), a.hireSender(e.Source))
		} else {
			a.crew.Wake(ctx, key, a.hireReceiver(key))
		}
	}
}

// note applies a move's rate, and reports whether its phase is news.
func (a *Agent) note(j *movestore.Journal, uid types.UID) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !j.Live() {
		_, known := a.orders[j.Name]
		delete(a.orders, j.Name)
		return known
	}
	known := a.orderOf(j)
	known.pace.follow(j)
	known.podsStopped.Store(j.PodsStopped)
	news := known.phase != j.Phase || known.uid != uid
	known.phase, known.uid = j.Phase, uid
	return news
}

// orderOf needs the lock.
func (a *Agent) orderOf(j *movestore.Journal) *order {
	if a.orders[j.Name] == nil {
		a.orders[j.Name] = &order{pace: newPace()}
		a.orders[j.Name].pace.follow(j)
	}
	return a.orders[j.Name]
}

// Run publishes the reports, and looks after the moving volumes that no journal has brought up, until ctx ends.
// It returns once the work of Notice has stopped too.
func (a *Agent) Run(ctx context.Context) {
	var publishing sync.WaitGroup
	publishing.Go(func() { a.board.publish(ctx, a.Annotate) })
	var checked map[volume.ID]bool
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		// A move may have been turned back while this node was away with its copy in service. One look tells.
		movedIn := map[volume.ID]bool{}
		for _, v := range a.Engine.MovedIn() {
			if movedIn[v.ID] = true; !checked[v.ID] {
				a.crew.Ensure(ctx, v.Move, a.hireReceiver(v.Move))
			}
		}
		checked = movedIn
		for _, v := range a.Engine.Moving() {
			if v.State == volume.Fenced {
				a.crew.Ensure(ctx, string(v.ID), a.hireSender(v.ID))
			} else {
				a.crew.Ensure(ctx, v.Move, a.hireReceiver(v.Move))
			}
		}
	}, recheck)
	publishing.Wait()
	a.crew.Wait()
}

// live finds the live journal with an entry that matches. It gives nil only if there is surely none.
func (a *Agent) live(
	ctx context.Context, matches func(*movestore.Journal, movestore.Entry) bool,
) (*movestore.Journal, movestore.Entry, error) {
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	all, err := movestore.Store{ConfigMaps: a.Journals}.List(ctx)
	if err != nil && !errors.Is(err, pvswap.ErrUnreadable) {
		return nil, movestore.Entry{}, err
	}
	for _, j := range all {
		for _, e := range j.Volumes {
			if j.Live() && matches(j, e) {
				return j, e, nil
			}
		}
	}
	return nil, movestore.Entry{}, err
}

// moving finds the volume, among those that are moving, that matches.
func (a *Agent) moving(matches func(*volume.Volume) bool) (found engine.Volume, exists bool) {
	for _, v := range a.Engine.Moving() {
		if matches(v.Volume) {
			return v, true
		}
	}
	return found, false
}
