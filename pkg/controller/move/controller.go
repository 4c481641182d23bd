// Package move is the controller's part in moves: it takes each VolumeMove through the phases of v1alpha1.MovePhase.
//
// Each phase is stored before its steps, and each step can be repeated, so the controller may be killed anywhere.
// What it holds in memory only times its waits. A move "stalls" while it waits for something that may never come;
// in Promoting, Fencing and Stopping, too long a stall undoes it.
package move

import (
	"context"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/placement"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
	"github.com/localpath-csi/localpath-csi/pkg/kube/workers"
)

const (
	// A step follows each request and each report at once, and otherwise one of these.
	fastPoll = 100 * time.Millisecond // while a claim may be Lost, and Kubernetes has to act
	podPoll  = 250 * time.Millisecond
	slowPoll = time.Second

	hurryFor      = 10 * time.Second
	checkInterval = 5 * time.Second // while copying; later phases check at each step

	stepTimeout    = 30 * time.Second
	silenceTimeout = 4 * v1alpha1.MoveHeartbeatInterval // after which a node counts as away
	stallTimeout   = 2 * time.Minute                    // in all, once the source is being fenced
	podTimeout     = time.Minute                        // for a pod to run on the destination
)

// Pods are those of one namespace.
type Pods interface {
	List(ctx context.Context, options metav1.ListOptions) (*corev1.PodList, error)
	Evict(ctx context.Context, pod metav1.Object, dryRun bool) error
	Remove(ctx context.Context, pod metav1.Object, graceSeconds *int64) error
}

// Options are what a Controller works with.
type Options struct {
	Store movestore.Store
	Swaps pvswap.Store
	Pods  func(namespace string) Pods
	Node  func(ctx context.Context, name string) (*corev1.Node, error)
	Raise func(context.Context, *corev1.Event) error
	// Objects reads what a move from a manifest is planned with, and which shares the pods of any move need.
	Objects func(context.Context) (placement.Objects, error)
}

// Controller carries out moves.
type Controller struct {
	Options
	workers  *workers.Pool[string] // by the move's name
	planning sync.Mutex            // a plan has the whole cluster in memory

	mu    sync.Mutex
	nodes map[string]nodeReports
}

// nodeReports is the last that a node has said of its moves.
type nodeReports struct {
	byKey      map[string]v1alpha1.MoveReport
	heartbeat  metav1.MicroTime
	received   time.Time // zero for the first, which may be of any age
	lacksShare bool
}

// fresh reports whether the node has spoken lately.
func (r nodeReports) fresh() bool { return time.Since(r.received) < silenceTimeout }

// New makes a Controller, which must be run.
func New(options Options) *Controller {
	c := &Controller{Options: options, nodes: map[string]nodeReports{}}
	c.workers = workers.New(func(name string) workers.Worker { return &worker{Controller: c, name: name} })
	return c
}

// Run takes steps until ctx ends.
func (c *Controller) Run(ctx context.Context) { c.workers.Run(ctx) }

// MoveChanged takes a move that is new or has changed.
func (c *Controller) MoveChanged(m *v1alpha1.VolumeMove) {
	if m.Status.Phase == "" || m.Status.Phase == v1alpha1.MoveEnded || cancelled(m) {
		c.workers.Wake(m.Name)
	} else { // most changes are the controller's own notes of progress
		c.workers.Ensure(m.Name)
	}
}

// NodeChanged takes a node's status.
func (c *Controller) NodeChanged(node *v1alpha1.LocalPathNode) {
	now := nodeReports{
		byKey: node.Status.Moves, heartbeat: node.Status.MoveHeartbeat, lacksShare: node.Status.LacksShare(),
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	before, known := c.nodes[node.Name]
	if known && (len(now.byKey) == 0 || before.heartbeat.Equal(&now.heartbeat)) {
		return
	}
	if known {
		now.received = time.Now()
	}
	c.nodes[node.Name] = now
	for key, report := range now.byKey {
		if !before.fresh() || report.DiffersFrom(before.byKey[key]) {
			c.workers.Wake(v1alpha1.MoveName(key))
		}
	}
}

func (c *Controller) reportsOf(node string) (reports nodeReports, known bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	reports, known = c.nodes[node]
	return reports, known
}

// Run carries out a cluster's moves until ctx ends.
func Run(ctx context.Context, client *kube.Client, namespace string) {
	store := movestore.New(client, namespace)
	c := New(Options{
		Store: store, Swaps: pvswap.New(client, namespace), Node: client.Nodes().Get,
		Pods:    func(namespace string) Pods { return client.Pods(namespace) },
		Raise:   client.Raise,
		Objects: func(ctx context.Context) (placement.Objects, error) { return placement.Read(ctx, client, store) },
	})
	var watches sync.WaitGroup
	defer watches.Wait()
	watches.Go(func() { client.LocalPathNodes().Follow(ctx, kube.OnEach(c.NodeChanged)) })
	watches.Go(func() { client.Moves().Follow(ctx, kube.OnEach(c.MoveChanged)) })
	c.Run(ctx)
}
