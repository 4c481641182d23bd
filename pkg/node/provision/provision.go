// Package provision stands between a node's csi-provisioner and its engine, and adds what the sidecar cannot see:
// the node's labels, the other claims of a pod, and a source that the API server has dropped.
package provision

import (
	"context"
	"maps"
	"sync"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/util/cache"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	// How long a call waits for the watches to show what the provisioner's have shown it.
	cacheTimeout  = 2 * time.Second
	cacheInterval = time.Millisecond
)

// Disks is the part of the engine that knows what a node has room for.
type Disks interface {
	Fit([]engine.PendingVolume) bool
	List() []engine.Volume
}

// Gate checks a node's calls against the cluster. It watches what it needs, so that a usual call asks nothing.
type Gate struct {
	client *kube.Client
	disks  Disks
	shares Shares
	node   string

	pending *kube.Cache[*corev1.PersistentVolumeClaim]
	classes *kube.Cache[*storagev1.StorageClass] // of this driver
	ownNode *kube.Cache[*corev1.Node]

	admitting sync.Mutex      // held from counting room until a claim is admitted to it
	admitted  *cache.Expiring // a volume.Claim to its UID
}

// NewGate makes the Gate of a node. It serves once it runs.
func NewGate(client *kube.Client, disks Disks, shares Shares, node string) *Gate {
	ours := func(class *storagev1.StorageClass) bool { return class.Provisioner == volume.DriverName }
	named := fields.OneTermEqualSelector("metadata.name", node).String()
	return &Gate{
		client: client, disks: disks, shares: shares, node: node, admitted: cache.NewExpiring(),
		pending: client.Claims(kube.AllNamespaces).Cache(
			kube.CacheOptions[*corev1.PersistentVolumeClaim]{Keep: claims.Pending}),
		classes: client.Classes().Cache(kube.CacheOptions[*storagev1.StorageClass]{Keep: ours}),
		ownNode: client.Nodes().Cache(kube.CacheOptions[*corev1.Node]{Fields: named}),
	}
}

// Run watches the cluster until ctx ends. The followers share its watch of all claims.
func (g *Gate) Run(ctx context.Context, followers ...kube.Follower[*corev1.PersistentVolumeClaim]) {
	var running sync.WaitGroup
	running.Go(func() { g.classes.Run(ctx) })
	running.Go(func() { g.ownNode.Run(ctx) })
	g.pending.Run(ctx, followers...)
	running.Wait()
}

// PendingClaim gives a claim that waits for a volume, or nil. CheckCreate has waited for the claim of its call.
func (g *Gate) PendingClaim(name volume.Claim) *corev1.PersistentVolumeClaim {
	return g.pending.Get(name.Namespace, name.Name)
}

// Class gives one of the driver's classes, or nil. known is false until they have been listed.
func (g *Gate) Class(name string) (_ *storagev1.StorageClass, known bool) {
	known = g.classes.HasSynced()
	return g.classes.Get("", name), known
}

// ClassesWith names the driver's classes that have these parameters, but for the provisioner's own.
func (g *Gate) ClassesWith(parameters map[string]string) (names []string) {
	for _, class := range g.classes.List() {
		if parsed, err := volume.ParseClass(class.Parameters); err == nil && maps.Equal(parsed.Parameters, parameters) {
			names = append(names, class.Name)
		}
	}
	return names
}

// CheckCreate is the interceptor that refuses a volume which would leave its claim empty by mistake, or its pod stuck.
func (g *Gate) CheckCreate(
	ctx context.Context, request any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler,
) (any, error) {
	create, isCreate := request.(*csi.CreateVolumeRequest)
	if !isCreate {
		return next(ctx, request)
	}
	class, invalid := volume.ParseClass(create.GetParameters())
	if invalid != nil || class.Claim == (volume.Claim{}) {
		return next(ctx, request)
	}
	claim, err := g.claim(ctx, class.Claim, create.GetName())
	switch {
	case err != nil:
		return nil, status.Errorf(codes.Unavailable, "cannot read claim %s: %v", class.Claim, err)
	case claim == nil:
		return next(ctx, request)
	case claims.HasDroppedSource(claim):
		return nil, status.Errorf(codes.InvalidArgument, "claim %s gets no volume: %s. "+
			"Make it again with a source in its own namespace, and no namespace in dataSourceRef",
			class.Claim, claims.DroppedSource)
	}
	if err := g.checkShares(ctx, claim); err != nil {
		return nil, err
	}
	if err := g.admit(ctx, claim); err != nil {
		return nil, err
	}
	response, err := next(ctx, request)
	if code := status.Code(err); code != codes.OK && code != codes.Aborted {
		g.admitted.Delete(class.Claim)
	}
	return response, err
}

// claim gives nil for one that no longer waits for this volume. Once the watch has shown that the claim is this
// node's, it has also shown the claims that were made before that.
func (g *Gate) claim(ctx context.Context, name volume.Claim, volumeName string) (*corev1.PersistentVolumeClaim, error) {
	var claim *corev1.PersistentVolumeClaim
	if waitForCache(ctx, func() bool {
		claim = g.pending.Get(name.Namespace, name.Name)
		return claim != nil && claims.VolumeName(claim) == volumeName &&
			claim.Annotations[pvinfo.SelectedNode] == g.node && g.classes.HasSynced()
	}) {
		return claim, nil
	}
	claim, err := g.client.Claims(name.Namespace).Get(ctx, name.Name)
	if apierrors.IsNotFound(err) || err == nil && (claims.VolumeName(claim) != volumeName || !claims.Pending(claim)) {
		return nil, nil
	}
	return claim, err
}

func waitForCache(ctx context.Context, done func() bool) bool {
	return wait.PollUntilContextTimeout(ctx, cacheInterval, cacheTimeout, true,
		func(context.Context) (bool, error) { return done(), nil }) == nil
}
