// Package guard keeps a claim from starting empty while some node has its data.
//
// Each node lists such claims in its LocalPathNode and follows the others', so a claim that has no such data costs no
// request. A node is "joining" from its entry into a cluster until it has heard from all others; claims wait meanwhile.
// What a node lists is its report.
package guard

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/disk"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/node/lookup"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	// A call that comes just after the driver's start waits this long for the first lists.
	startTimeout  = 15 * time.Second
	startInterval = 200 * time.Millisecond
	joinInterval  = time.Second
	pollInterval  = 5 * time.Second
	apiTimeout    = 10 * time.Second
)

// Engine is the part of the engine that a Guard reports on.
type Engine interface {
	NewVolumes() []engine.Volume
	SetMembership(string) error
	Disks() []engine.Disk
	ShareDisks() []engine.Disk
	List() []engine.Volume
	// Unread lists the shares of which List may lack volumes for now.
	Unread() []volume.DiskID
	Joining() bool
	Joined() error
	FormerPeers(cluster string) []volume.DiskID
	SetPeers(on volume.DiskID, peers disk.Peers) error
}

// Guard is an engine.ClaimGuard.
type Guard struct {
	cluster   lookup.Cluster
	namespace string
	publish   func(change func(*v1alpha1.LocalPathNodeStatus))
	ready     chan struct{} // closed once this node's report and the others' are known

	mu      sync.Mutex
	own     *report
	waitFor string // whom a new cluster has yet to hear from
	// Both are by node, and nil until they have been listed.
	pods    map[string]driverPod
	reports map[string]*report
}

// driverPod is the pod of one node's driver.
type driverPod struct {
	name     string
	upgraded bool // it is not of the DaemonSet's first template
}

// driver is what is known of one node's driver.
type driver struct {
	upgraded bool
	report   *report // nil until it has made one
}

// New makes a node's Guard, which passes no claim until it runs.
func New(cluster lookup.Cluster, namespace string, publish func(func(*v1alpha1.LocalPathNodeStatus))) *Guard {
	return &Guard{cluster: cluster, namespace: namespace, publish: publish, ready: make(chan struct{}), own: &report{}}
}

// CheckNewClaim fails if a claim must wait for data that an earlier one has left.
func (g *Guard) CheckNewClaim(ctx context.Context, name volume.Claim) error {
	select {
	case <-g.ready:
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(startTimeout):
		return volume.ErrOffline.Errorf("node %s cannot tell yet whether claim %s has data on some node: "+
			"it has not been able to read its Node, the PVs and the driver's pods. See its driver's log",
			g.cluster.Node, name)
	}
	copied, err := g.cluster.StandsFor(ctx, name)
	if err == nil {
		name, err = g.finalClaim(ctx, cmp.Or(copied, name))
	}
	if err != nil {
		return err
	}
	holders, waitFor := g.holdersOf(name)
	holders = slices.DeleteFunc(holders, func(node string) bool { return g.isRemoved(ctx, node) })
	if len(holders) == 0 && waitFor == "" {
		return nil
	}
	if claim, err := g.getClaim(ctx, name); err != nil || claim.Annotations[volume.StartEmpty] == "true" {
		return err
	}
	target := name.Name + " -n " + name.Namespace
	orEmpty := "For a new volume, run `kubectl annotate pvc " + target + " " + volume.StartEmpty + "=true`"
	if len(holders) == 0 {
		return volume.ErrOffline.Errorf("the driver is new in this cluster, "+
			"and claim %s may have data from an earlier one. "+
			"It waits for %s. %s", name, waitFor, orEmpty)
	}
	if copied != (volume.Claim{}) {
		return volume.ErrRefused.Errorf("node %s has earlier data of claim %s, which could later be taken for this "+
			"copy. If an undo has kept it, run `kubectl localpath adopt --copy %s --release`, and otherwise see "+
			"`kubectl localpath volumes --orphans`. %s", strings.Join(holders, " and node "), name, target, orEmpty)
	}
	return volume.ErrRefused.Errorf("node %s has the data of an earlier claim %s. To give it to this one, run "+
		"`%s %s`. %s", strings.Join(holders, " and node "), name, claims.DataIsKept, target, orEmpty)
}

// finalClaim is claims.Final, at no cost for most claims.
func (g *Guard) finalClaim(ctx context.Context, name volume.Claim) (volume.Claim, error) {
	if !strings.HasPrefix(name.Name, claims.PrimePrefix) {
		return name, nil
	}
	claim, err := g.getClaim(ctx, name)
	if err != nil {
		return name, err
	}
	return claims.Final(claim), nil
}

func (g *Guard) getClaim(ctx context.Context, name volume.Claim) (*corev1.PersistentVolumeClaim, error) {
	claim, err := g.cluster.Client.Claims(name.Namespace).Get(ctx, name.Name)
	if apierrors.IsNotFound(err) { // a final error, or the provisioner would go on trying for it
		return nil, volume.ErrRefused.Errorf("claim %s has been deleted", name)
	}
	if err != nil {
		return nil, volume.ErrOffline.Errorf("cannot read claim %s: %w", name, err)
	}
	return claim, nil
}

func (g *Guard) holdersOf(claim volume.Claim) (holders []string, waitFor string) {
	wanted := digest(claim)
	g.mu.Lock()
	defer g.mu.Unlock()
	if keeps(g.own, wanted) {
		holders = append(holders, g.cluster.Node)
	}
	for node, r := range g.reports {
		if node != g.cluster.Node && keeps(r, wanted) {
			holders = append(holders, node)
		}
	}
	slices.Sort(holders)
	return holders, g.waitFor
}

// isRemoved is true of a node that has been deleted or forgotten. One that is only down keeps its claims waiting.
func (g *Guard) isRemoved(ctx context.Context, name string) bool {
	node, err := g.cluster.Client.Nodes().Get(ctx, name)
	return apierrors.IsNotFound(err) || err == nil && node.Annotations[v1alpha1.ForgottenAnnotation] != "" &&
		!schedule.Ready(node)
}
