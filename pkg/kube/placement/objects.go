package placement

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"
	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Objects is what a plan needs of the API server.
type Objects struct {
	Nodes        []corev1.Node
	Namespaces   []corev1.Namespace
	Pods         []corev1.Pod
	PVCs         []corev1.PersistentVolumeClaim
	PVs          []corev1.PersistentVolume
	Classes      []storagev1.StorageClass
	StatefulSets []appsv1.StatefulSet
	Deployments  []appsv1.Deployment
	CronJobs     []batchv1.CronJob
	Moves        []movestore.Summary
	Drivers      []v1alpha1.LocalPathNode // only if some PV is shared
}

// planner is all that a plan is made from.
type planner struct {
	Request
	Objects
	index     pvinfo.Index
	claims    map[volume.Claim]*corev1.PersistentVolumeClaim
	byName    map[string]*corev1.PersistentVolume
	consumers []*consumer
	shares    Shares

	hosts map[string]*host // the nodes that were asked, or nil if none can be
	kinds []nodeapi.VolumeKind
}

// Read lists the Objects.
func Read(ctx context.Context, client *kube.Client, moves movestore.Store) (o Objects, err error) {
	// First, so that a PV which a move has taken away is either in a move that is under way or back.
	if o.Moves, err = moves.List(ctx); err == nil {
		calls, ctx := errgroup.WithContext(ctx)
		calls.Go(into(ctx, &o.Nodes, client.Nodes().List))
		calls.Go(into(ctx, &o.Namespaces, client.Namespaces().List))
		calls.Go(into(ctx, &o.Pods, client.Pods(kube.AllNamespaces).List))
		calls.Go(into(ctx, &o.PVCs, client.Claims(kube.AllNamespaces).List))
		calls.Go(into(ctx, &o.PVs, client.Volumes().List))
		calls.Go(into(ctx, &o.Classes, client.Classes().List))
		calls.Go(into(ctx, &o.StatefulSets, client.StatefulSets().List))
		calls.Go(into(ctx, &o.Deployments, client.Deployments().List))
		calls.Go(into(ctx, &o.CronJobs, client.CronJobs().List))
		err = calls.Wait()
	}
	if err == nil && slices.ContainsFunc(o.PVs, func(pv corev1.PersistentVolume) bool { return pvinfo.Shared(&pv) }) {
		err = into(ctx, &o.Drivers, client.LocalPathNodes().List)()
	}
	if err != nil {
		return o, fmt.Errorf("a move is planned from the whole cluster, which cannot be read: %w", err)
	}
	return o, nil
}

func into[Item any, List runtime.Object](
	ctx context.Context, items *[]Item, list func(context.Context, metav1.ListOptions) (List, error),
) func() error {
	return func() error {
		all, err := list(ctx, metav1.ListOptions{})
		if err != nil {
			return err
		}
		found, err := meta.GetItemsPtr(all)
		if err == nil {
			*items = *found.(*[]Item) //nolint:errcheck // each call names the list's own type
		}
		return err
	}
}

func newPlanner(o Objects, r Request) (*planner, error) {
	s := &planner{
		Request: r, Objects: o, index: pvinfo.NewIndex(o.Nodes), shares: NewShares(o.Nodes, o.Drivers),
		claims: map[volume.Claim]*corev1.PersistentVolumeClaim{}, byName: map[string]*corev1.PersistentVolume{},
	}
	for i := range o.PVCs {
		claim := &o.PVCs[i]
		s.claims[volume.Claim{Namespace: claim.Namespace, Name: claim.Name}] = claim
	}
	for i := range o.PVs {
		s.byName[o.PVs[i].Name] = &o.PVs[i]
	}
	s.findConsumers()
	for _, name := range []string{r.From, r.To} {
		if name != "" && !slices.ContainsFunc(o.Nodes, func(node corev1.Node) bool { return node.Name == name }) {
			return nil, fmt.Errorf("there is no node %q: see `kubectl get nodes`", name)
		}
	}
	if r.From != "" && r.From == r.To {
		return nil, errors.New("--from and --to name the same node")
	}
	return s, nil
}

func (s *planner) nodeOf(pv *corev1.PersistentVolume) string {
	_, name := s.index.Node(pv)
	return name
}

// pvOf is nil for a claim that is not bound, and for a moment during a move.
func (s *planner) pvOf(name volume.Claim) *corev1.PersistentVolume {
	if claim := s.claims[name]; claim != nil {
		if pv := s.byName[claim.Spec.VolumeName]; pv != nil && pv.Spec.ClaimRef != nil &&
			pv.Spec.ClaimRef.UID == claim.UID {
			return pv
		}
	}
	return nil
}

// claimOf is empty for a PV that is not bound.
func (s *planner) claimOf(pv *corev1.PersistentVolume) volume.Claim {
	if name := pvinfo.Claim(pv); s.pvOf(name) == pv {
		return name
	}
	return volume.Claim{}
}

// lastMove is nil if no journal names the PV.
func (s *planner) lastMove(pv string) (last *movestore.Summary) {
	for i := range s.Moves {
		if m := &s.Moves[i]; slices.Contains(m.PVs, pv) && (last == nil || last.Ended()) {
			last = m
		}
	}
	return last
}

func (s *planner) underWay(pv string) *movestore.Summary {
	if m := s.lastMove(pv); m != nil && !m.Ended() {
		return m
	}
	return nil
}
