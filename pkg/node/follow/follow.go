// Package follow brings a volume's snapshots to the node that a move has taken it to. The old node sends them, and a
// move never waits for that.
//
// A follower is one VolumeSnapshot, or the repository of all scheduled snapshots. The new node fills a draft of each in
// its volume's history folder, from the phase Copying on. Once the PV leads to that volume it keeps the draft: a
// VolumeSnapshot as a snapshot of the same name, which the old node then names in the content's status, and a
// repository by merging it into the volume's own. The old node erases its copy on proof, once the move cannot be
// reverted. Until then a note in its history folder keeps that from being purged, and outlasts a restart.
//
// Lock order: a volume's drafts, then its scheduled runs. Service.mu is never held during I/O.
package follow

import (
	"context"
	"io"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/disk"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/workers"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	apiTimeout = 10 * time.Second
	sweepEvery = time.Minute
)

// Peers calls the methods of these names on another node's Service.
type Peers interface {
	Expect(ctx context.Context, node string, f nodeapi.Follower) error
	Receive(ctx context.Context, node string, f nodeapi.Follower) (io.ReadWriteCloser, error)
	Keep(ctx context.Context, node string, f nodeapi.Follower) (nodeapi.Kept, error)
	InUse(ctx context.Context, node string, snapshot volume.ID) (bool, error)
	// NodeName undoes volume.TopologyValue.
	NodeName(ctx context.Context, value string) (string, error)
}

// Options are what a Service works with.
type Options struct {
	Node   string
	Engine *engine.Engine
	Client *kube.Client
	Peers  Peers
	// Sidecar is as in snapshot.Router. It is empty if VolumeSnapshots are off.
	Sidecar string
	// WhileIdle is history.Service.WhileIdle.
	WhileIdle func(ctx context.Context, id volume.ID, change func() error) error
}

// Service is one node's part, as the old node and as the new.
type Service struct {
	Options
	senders *workers.Pool[volume.ID]
	sweep   chan struct{}
	// sending is held for each stream, so that the room which one has found is not taken by another.
	sending chan struct{}
	// handing is held while a content is read and acted on, since several volumes of one name may have left.
	handing sync.Mutex

	mu       sync.Mutex
	leaving  map[volume.ID]*leaving
	arriving map[volume.ID]*drafts
	undone   map[string]bool // the keys of volumes whose move to this node has been turned back
}

// leaving is what is known of a volume's departure, apart from its sender.
type leaving struct {
	phase     string // with the move's id
	endEarly  context.CancelFunc
	bytesLeft int64
	rate      int64
}

// New makes a Service, which must be run.
func New(options Options) *Service {
	s := &Service{
		Options: options, sweep: make(chan struct{}, 1), sending: make(chan struct{}, 1),
		leaving: map[volume.ID]*leaving{}, arriving: map[volume.ID]*drafts{}, undone: map[string]bool{},
	}
	s.senders = workers.New(func(id volume.ID) workers.Worker { return &sender{Service: s, source: id} })
	return s
}

// Run does the work until ctx ends.
func (s *Service) Run(ctx context.Context) {
	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() { s.senders.Run(ctx) })
	running.Go(func() {
		wait.UntilWithContext(ctx, func(context.Context) {
			for _, id := range s.Engine.HistoriesWith(disk.LeavingFile) {
				s.senders.Ensure(id)
			}
		}, sweepEvery)
	})
	for ctx.Err() == nil {
		s.sweepDrafts(ctx, time.Now())
		select {
		case <-ctx.Done():
		case <-s.sweep:
		case <-time.After(sweepEvery):
		}
	}
}

// isPlanned is false for a failover that a lost node or disk has caused.
func isPlanned(m *v1alpha1.VolumeMove) bool {
	return m.Spec.Failover == "" || m.Spec.Failover == v1alpha1.CauseDrained
}

func isTurnedBack(m *v1alpha1.VolumeMove) bool {
	return m.Status.UndoneIn != "" || m.Status.Phase == v1alpha1.MoveReverting
}

// MoveChanged takes a move that is new or has changed. It does not block.
func (s *Service) MoveChanged(m *v1alpha1.VolumeMove) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, v := range m.Status.Volumes {
		switch {
		case !v.Source.Valid() || !isPlanned(m):
		case m.Status.From == s.Node:
			s.track(m, v.Source)
		case m.Spec.To == s.Node && isTurnedBack(m):
			s.undone[v.Source.Key()] = true
			select {
			case s.sweep <- struct{}{}:
			default:
			}
		}
	}
}

// track needs s.mu.
func (s *Service) track(m *v1alpha1.VolumeMove, id volume.ID) {
	l := s.leavingOf(id)
	if l.rate = m.Spec.BytesPerSecond; m.Status.Phase == v1alpha1.MoveCommitted {
		l.rate = 0 // a drain may be keeping the pod waiting
	}
	if phase := m.ID() + " " + string(m.Status.Phase); l.phase != phase {
		l.phase = phase
		if m.Status.Phase != v1alpha1.MoveCopying {
			l.endEarly() // the last pass is to have the disks and the network to itself
		}
		s.senders.Wake(id)
	} else if l.rate > 0 {
		l.endEarly()
	}
}

// leavingOf needs s.mu.
func (s *Service) leavingOf(id volume.ID) *leaving {
	if s.leaving[id] == nil {
		s.leaving[id] = &leaving{endEarly: func() {}}
	}
	return s.leaving[id]
}

func (s *Service) withLeaving(id volume.ID, use func(*leaving)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	use(s.leavingOf(id))
}

// Pending is about how many bytes of a volume's snapshots are still to be sent. It is above 0 until the new node has
// them all in use, apart from those that it has refused.
func (s *Service) Pending(source volume.ID) (bytesLeft int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if l := s.leaving[source]; l != nil {
		return l.bytesLeft
	}
	return 0
}

func (s *Service) moves(ctx context.Context) ([]v1alpha1.VolumeMove, error) {
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	list, err := kube.ListAll(ctx, s.Client.Moves())
	if err != nil {
		return nil, err
	}
	return list.Items, nil
}

func get[Object any](
	ctx context.Context, read func(context.Context, string) (Object, error), name string,
) (Object, error) {
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	return read(ctx, name)
}
