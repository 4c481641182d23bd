// Package failover decides where standbys are, and when volumes leave a node that is lost or drained. It only writes
// assignments and begins or cancels moves: the nodes and package move do the rest.
//
// Each pass goes by caches until something is to be decided, and then decides from a fresh reading of the cluster.
// What it holds in memory only times its waits, so a restart makes it wait longer and never act sooner.
package failover

import (
	"context"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/placement"
)

const (
	passTimeout = time.Minute
	passGap     = 50 * time.Millisecond // lets a burst of changes share one pass
)

// Mover begins and cancels moves, as a movestore.Store does.
type Mover interface {
	Begin(ctx context.Context, spec movestore.Spec) (name string, err error)
	Cancel(ctx context.Context, name string) error
}

// Updater reads and writes objects of one kind, with no cache.
type Updater[Object any] interface {
	Get(ctx context.Context, name string) (Object, error)
	Update(ctx context.Context, object Object) error
}

// Watches each serve a Follower until ctx ends, and begin with its Listed.
type Watches struct {
	Volumes func(context.Context, kube.Follower[*corev1.PersistentVolume])
	Claims  func(context.Context, kube.Follower[*corev1.PersistentVolumeClaim])
	Classes func(context.Context, kube.Follower[*storagev1.StorageClass])
	Nodes   func(context.Context, kube.Follower[*corev1.Node])
	Drivers func(context.Context, kube.Follower[*v1alpha1.LocalPathNode])
	Moves   func(context.Context, kube.Follower[*v1alpha1.VolumeMove])
	Pods    func(context.Context, kube.Follower[*corev1.Pod]) // runs only while a drain may need it
}

// Options are what a Controller works with.
type Options struct {
	Watch   Watches
	Moves   Mover
	Volumes Updater[*corev1.PersistentVolume]
	Nodes   Updater[*corev1.Node]
	Raise   func(context.Context, *corev1.Event) error
	// Objects reads the whole cluster, which is costly.
	Objects func(context.Context) (placement.Objects, error)
}

// Controller assigns standbys and begins failovers.
type Controller struct {
	Options
	volumes *table[*corev1.PersistentVolume]
	claims  *table[*corev1.PersistentVolumeClaim]
	classes *table[*storagev1.StorageClass]
	nodes   *table[*corev1.Node]
	drivers *table[*v1alpha1.LocalPathNode]
	moves   *table[*v1alpha1.VolumeMove]

	// Two loops, so that no failover waits while many standbys are assigned.
	wakeAssigner, wakeRescuer signal
}

// New makes a Controller, which must be run.
func New(options Options) *Controller {
	c := &Controller{Options: options, wakeAssigner: make(signal, 1), wakeRescuer: make(signal, 1)}
	wake := func() { c.wakeAssigner.send(); c.wakeRescuer.send() }
	c.volumes, c.claims = newTable(trimVolume, isOurs, wake), newTable(trimClaim, nil, wake)
	c.classes, c.nodes = newTable(trimClass, nil, wake), newTable(trimNode, nil, wake)
	c.drivers, c.moves = newTable(trimDriver, nil, wake), newTable(trimMove, nil, wake)
	return c
}

// Run works until ctx ends.
func (c *Controller) Run(ctx context.Context) {
	var all sync.WaitGroup
	all.Go(func() { c.Watch.Volumes(ctx, c.volumes.follower()) })
	all.Go(func() { c.Watch.Claims(ctx, c.claims.follower()) })
	all.Go(func() { c.Watch.Classes(ctx, c.classes.follower()) })
	all.Go(func() { c.Watch.Nodes(ctx, c.nodes.follower()) })
	all.Go(func() { c.Watch.Drivers(ctx, c.drivers.follower()) })
	all.Go(func() { c.Watch.Moves(ctx, c.moves.follower()) })
	all.Go(func() { c.loop(ctx, c.wakeAssigner, newAssigner(c).pass) })
	r := newRescuer(c)
	r.pods.start = func() (stop func()) {
		ctx, stop := context.WithCancel(ctx)
		follower := r.pods.follower()
		all.Go(func() { c.Watch.Pods(ctx, follower) })
		return stop
	}
	c.loop(ctx, c.wakeRescuer, r.pass)
	all.Wait()
}

type signal chan struct{}

func (s signal) send() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// loop makes a pass after each change, and after the time that the last pass has given.
func (c *Controller) loop(ctx context.Context, wake signal, pass func(context.Context, *cluster) time.Duration) {
	for delay := time.Hour; ctx.Err() == nil; time.Sleep(passGap) {
		select {
		case <-ctx.Done():
			return
		case <-wake:
		case <-time.After(delay):
		}
		if now := c.cached(); now != nil {
			ctx, cancel := context.WithTimeout(ctx, passTimeout)
			delay = pass(ctx, now)
			cancel()
		}
	}
}

// Run looks after a cluster's volumes until ctx ends.
func Run(ctx context.Context, client *kube.Client, namespace string) {
	store := movestore.New(client, namespace)
	New(Options{
		Moves: store, Volumes: client.Volumes(), Nodes: client.Nodes(), Raise: client.Raise,
		Objects: func(ctx context.Context) (placement.Objects, error) { return placement.Read(ctx, client, store) },
		Watch: Watches{
			Volumes: trimming(client.Volumes().Cache, trimVolume),
			Claims:  trimming(client.Claims(kube.AllNamespaces).Cache, trimClaim),
			Classes: client.Classes().Follow,
			Nodes:   trimming(client.Nodes().Cache, trimNode),
			Drivers: trimming(client.LocalPathNodes().Cache, trimDriver),
			Moves:   client.Moves().Follow,
			Pods:    trimming(client.Pods(kube.AllNamespaces).Cache, trimPod),
		},
	}).Run(ctx)
}

// trimming is a watch that never holds a whole list untrimmed.
func trimming[Object object](
	cache func(kube.CacheOptions[Object]) *kube.Cache[Object], trim func(Object) Object,
) func(context.Context, kube.Follower[Object]) {
	return func(ctx context.Context, follower kube.Follower[Object]) {
		cache(kube.CacheOptions[Object]{Trim: trim, Keep: func(Object) bool { return false }}).Run(ctx, follower)
	}
}
