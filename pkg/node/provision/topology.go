package provision

import (
	"context"
	"maps"
	"sync/atomic"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const topologyInterval = 2 * time.Second

// Topology tells one run of csi-provisioner the node's labels that the classes' allowedTopologies name.
//
// The sidecar refuses a class whose terms have any other label than those of NodeGetInfo, which it calls once. The
// kubelet must not get that answer: it would own the labels, and refuse the driver when one of them changes.
type Topology struct {
	gate     *Gate
	reported atomic.Pointer[labels.Set]
}

// NewTopology makes a Topology that has reported nothing yet.
func (g *Gate) NewTopology() *Topology { return &Topology{gate: g} }

// AddLabels is the interceptor that adds them to the answer of NodeGetInfo.
func (t *Topology) AddLabels(
	ctx context.Context, request any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler,
) (any, error) {
	response, err := next(ctx, request)
	if info, isInfo := response.(*csi.NodeGetInfoResponse); isInfo && err == nil {
		waitForCache(ctx, func() bool { return t.gate.classes.HasSynced() && t.gate.ownNode.HasSynced() })
		needed, _ := t.gate.labels()
		t.reported.Store(&needed)
		own := info.GetAccessibleTopology().GetSegments()
		info.AccessibleTopology = &csi.Topology{Segments: labels.Merge(needed, own)}
	}
	return response, err
}

// WaitOutdated returns when ctx ends, or when the provisioner has to start again: it lacks a label that a class
// needs, or it publishes the node's room under one that the node has lost.
func (t *Topology) WaitOutdated(ctx context.Context) {
	_ = wait.PollUntilContextCancel(ctx, topologyInterval, false, func(context.Context) (bool, error) {
		reported := t.reported.Load()
		needed, all := t.gate.labels()
		if reported == nil || all == nil || within(needed, *reported) && within(*reported, all) {
			return false, nil
		}
		klog.InfoS("Having csi-provisioner start again for the allowedTopologies of the classes", "labels", needed)
		return true, nil
	})
}

func within(some, all labels.Set) bool { return labels.SelectorFromValidatedSet(some).Matches(all) }

// labels gives the node's labels that classes need, and all of them. The latter are nil while the Node is unknown.
func (g *Gate) labels() (needed, all labels.Set) {
	node := g.ownNode.Get("", g.node)
	if node == nil {
		return nil, nil
	}
	needed = labels.Set{}
	for _, class := range g.classes.List() {
		matched, _ := claims.AllowedTerm(class, node)
		maps.Copy(needed, matched)
	}
	delete(needed, volume.TopologyKey) // it is always reported
	return needed, node.Labels
}
