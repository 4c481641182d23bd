// Package standby is a node's part in standbys. It goes by the assignments that the controller writes on PVs.
//
// For its own volumes the node is the primary: it sends rounds and pings, and under "failover: auto" it lets pods run
// only while it has a permit. For other nodes' volumes it keeps copies, reports on them, and promotes one when a move
// asks. It also takes a volume out of service when it finds that a failover has taken its place.
//
// A session is a group's streams between the two nodes. A node with no standby makes no request.
// Service.mu is never held during I/O. guards.applying comes before it.
package standby

import (
	"context"
	"fmt"
	"io"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	apiTimeout = 5 * time.Second
	sweepEvery = 10 * time.Second
)

// Engine is the part of the engine that has standbys.
type Engine interface {
	Get(volume.ID) (engine.Volume, error)
	List() []engine.Volume
	IsDeleted(volume.ID) bool
	SendRounds([]*volume.Volume, io.ReadWriteCloser) (engine.RoundSender, error)
	ForgetRounds(volume.ID)

	SetGuarded(volume.ID, bool) error
	Targets(...volume.ID) (map[volume.ID][]string, error)
	Guard(map[string]engine.Permit) error
	Supersede(volume.ID) error
	StopWriters(volume.ID) error

	Standbys() []engine.Volume
	CreateStandby(ctx context.Context, source *volume.Volume, usedBytes int64) (engine.Volume, error)
	ReceiveRounds(ctx context.Context, ids []volume.ID, token string, conn io.ReadWriteCloser, committed func()) error
	SettleStandby(context.Context, volume.ID) error
	Promote(context.Context, engine.Promotion) (engine.Volume, error)
	TrashStandby(volume.ID) error
	DeleteStandby(volume.ID) error
}

// Peers calls the methods of these names on another node's Service.
type Peers interface {
	ReceiveRounds(ctx context.Context, node string, r nodeapi.StandbyRequest) (io.ReadWriteCloser, error)
	EchoPings(ctx context.Context, node string, r nodeapi.StandbyRequest) (io.ReadWriteCloser, error)
	Fate(ctx context.Context, node string, id volume.ID) (nodeapi.Fate, error)
	// NodeName undoes volume.TopologyValue.
	NodeName(ctx context.Context, value string) (string, error)
}

// Cluster reads the API server, with no cache.
type Cluster interface {
	// Heartbeat changes whenever a node's kubelet renews its Lease. It is empty if there is none.
	Heartbeat(ctx context.Context, node string) (string, error)
	// Status is empty if the node has no LocalPathNode.
	Status(ctx context.Context, node string) (v1alpha1.LocalPathNodeStatus, error)
	// NodeOf names the node that last had a disk, or gives "".
	NodeOf(context.Context, volume.DiskID) (string, error)
	Raise(context.Context, *corev1.Event) error
}

// Options are what a Service works with.
type Options struct {
	Node    string
	Engine  Engine
	Peers   Peers
	Cluster Cluster
	Store   movestore.Store
	Volumes pvinfo.Reader
	// TrashPassedOver is the engine's, and tells the claim.
	TrashPassedOver func(context.Context, engine.Volume) error
	// Publish changes the node's status.
	Publish func(change func(*v1alpha1.LocalPathNodeStatus))
}

// Service serves the standbys of one node.
type Service struct {
	Options
	guards guards
	// Each of these has a loop take a step now.
	wakePrimaries, wakeCopies, wakeSweep signal

	mu         sync.Mutex
	assigned   map[string]*assigned // by PV; nil until those have been listed
	superseded map[volume.ID]bool   // on any node
	everHere   map[string]bool      // the keys of all standbys that have been assigned to this node
	moving     map[string]*moving   // by PV
	primaries  map[string]*primary  // by their key
	copies     map[string]*kept     // by PV
	reported   map[string]v1alpha1.StandbyReport
	signs      map[string]*signs // by the topology value of a primary's node
	slots      map[string]signal // by the standby's node
}

// New makes a Service, which must be run and be told of the PVs.
func New(options Options) *Service {
	return &Service{
		Options: options, guards: guards{byID: map[volume.ID]*guard{}, wake: newSignal()},
		wakePrimaries: newSignal(), wakeCopies: newSignal(), wakeSweep: newSignal(),
		everHere: map[string]bool{},
		moving:   map[string]*moving{}, primaries: map[string]*primary{}, copies: map[string]*kept{},
		signs: map[string]*signs{}, slots: map[string]signal{},
	}
}

// Run does the work until ctx ends.
func (s *Service) Run(ctx context.Context) {
	var running sync.WaitGroup
	defer running.Wait()
	s.findGuarded()
	s.mu.Lock()
	s.guards.started = time.Now()
	s.mu.Unlock()
	sweeper, stopper := &sweeper{Service: s}, &stopper{s, map[volume.ID]bool{}}
	for _, loop := range []struct {
		wake signal
		step func(context.Context) time.Duration
	}{
		{s.wakePrimaries, func(ctx context.Context) time.Duration { return s.startPrimaries(ctx, &running) }},
		{s.wakeCopies, s.report},
		{s.wakeSweep, stopper.stopSuperseded},
		{s.guards.wake, s.enforcePermits},
		{nil, s.renewPermits},
		{nil, s.listenForSigns},
		{nil, sweeper.sweep},
	} {
		running.Go(func() {
			for loop.wake.wait(ctx, loop.step(ctx)) {
			}
		})
	}
}

type signal chan struct{}

func newSignal() signal { return make(signal, 1) }

func (s signal) send() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// wait is false once ctx has ended.
func (s signal) wait(ctx context.Context, atMost time.Duration) bool {
	select {
	case <-ctx.Done():
	case <-s:
	case <-time.After(atMost):
	}
	return ctx.Err() == nil
}

// Fate tells another node what has become of a volume.
func (s *Service) Fate(id volume.ID) nodeapi.Fate {
	if v, err := s.Engine.Get(id); err == nil && v.State == volume.Ready {
		return nodeapi.FateServed
	}
	if s.Engine.IsDeleted(id) {
		return nodeapi.FateDeleted
	}
	return nodeapi.FateUnknown
}

// warn raises an event on a claim, one for each identity.
func (s *Service) warn(ctx context.Context, claim corev1.ObjectReference, reason, message string, identity any) bool {
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	event := kube.NewWarning(claim, reason, fmt.Sprintf("%.1000s", message), claim.UID, reason, identity)
	event.Source.Host = s.Node
	err := s.Cluster.Raise(ctx, event)
	if err != nil {
		klog.V(1).InfoS("Cannot raise an event yet", "reason", reason, "message", message, "err", err)
	}
	return err == nil
}
