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
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// objects is what the API server has.
type objects struct {
	nodes       *corev1.NodeList
	namespaces  *corev1.NamespaceList
	pods        *corev1.PodList
	claimList   *corev1.PersistentVolumeClaimList
	pvList      *corev1.PersistentVolumeList
	classes     *storagev1.StorageClassList
	sets        *appsv1.StatefulSetList
	deployments *appsv1.DeploymentList
	cronJobs    *batchv1.CronJobList
	moves       []movestore.Status
}

// survey is all that a plan is made from.
type survey struct {
	Request
	objects
	index  pvinfo.Index
	claims map[volume.Claim]*corev1.PersistentVolumeClaim
	byName map[string]*corev1.PersistentVolume
	users  []*user

	hosts  map[string]*host // the nodes that were asked
	wishes []nodeapi.Wish
}

func read(ctx context.Context, c inventory.Cluster) (o objects, err error) {
	// First, so that a PV which a move has taken away is either in a move that is under way or back.
	if o.moves, err = movestore.New(c.Kube).List(ctx); err != nil {
		return o, err
	}
	core, apps, all := c.Kube.CoreV1(), c.Kube.AppsV1(), metav1.NamespaceAll
	calls, ctx := errgroup.WithContext(ctx)
	calls.Go(into(ctx, &o.nodes, core.Nodes().List))
	calls.Go(into(ctx, &o.namespaces, core.Namespaces().List))
	calls.Go(into(ctx, &o.pods, core.Pods(all).List))
	calls.Go(into(ctx, &o.claimList, core.PersistentVolumeClaims(all).List))
	calls.Go(into(ctx, &o.pvList, core.PersistentVolumes().List))
	calls.Go(into(ctx, &o.classes, c.Kube.StorageV1().StorageClasses().List))
	calls.Go(into(ctx, &o.sets, apps.StatefulSets(all).List))
	calls.Go(into(ctx, &o.deployments, apps.Deployments(all).List))
	calls.Go(into(ctx, &o.cronJobs, c.Kube.BatchV1().CronJobs(all).List))
	err = calls.Wait()
	return o, err
}

func into[List any](
	ctx context.Context, result *List, list func(context.Context, metav1.ListOptions) (List, error),
) func() error {
	return func() (err error) {
		*result, err = list(ctx, metav1.ListOptions{})
		return err
	}
}

func look(ctx context.Context, c inventory.Cluster, r Request) (*survey, error) {
	o, err := read(ctx, c)
	if err != nil {
		return nil, fmt.Errorf("a move is planned from the whole cluster, which cannot be read: %w", err)
	}
	s := &survey{
		Request: r, objects: o, index: pvinfo.NewIndex(o.nodes.Items),
		claims: map[volume.Claim]*corev1.PersistentVolumeClaim{}, byName: map[string]*corev1.PersistentVolume{},
	}
	for i := range o.claimList.Items {
		claim := &o.claimList.Items[i]
		s.claims[volume.Claim{Namespace: claim.Namespace, Name: claim.Name}] = claim
	}
	for i := range o.pvList.Items {
		s.byName[o.pvList.Items[i].Name] = &o.pvList.Items[i]
	}
	s.findUsers()
	for _, name := range []string{r.From, r.To} {
		if name != "" && !slices.ContainsFunc(o.nodes.Items, func(node corev1.Node) bool { return node.Name == name }) {
			return nil, fmt.Errorf("there is no node %q: see `kubectl get nodes`", name)
		}
	}
	if r.From != "" && r.From == r.To {
		return nil, errors.New("--from and --to name the same node")
	}
	return s, nil
}

func (s *survey) nodeOf(pv *corev1.PersistentVolume) string {
	_, name := s.index.Node(pv)
	return name
}

// pvOf is nil for a claim that is not bound, and for a moment during a move.
func (s *survey) pvOf(name volume.Claim) *corev1.PersistentVolume {
	if claim := s.claims[name]; claim != nil {
		if pv := s.byName[claim.Spec.VolumeName]; pv != nil && pv.Spec.ClaimRef != nil &&
			pv.Spec.ClaimRef.UID == claim.UID {
			return pv
		}
	}
	return nil
}

// claimOf is empty for a PV that is not bound.
func (s *survey) claimOf(pv *corev1.PersistentVolume) volume.Claim {
	if name := pvinfo.Claim(pv); s.pvOf(name) == pv {
		return name
	}
	return volume.Claim{}
}

// lastMove is nil if no journal names the PV.
func (s *survey) lastMove(pv string) (last *movestore.Status) {
	for i := range s.moves {
		if m := &s.moves[i]; slices.Contains(m.PVs, pv) && (last == nil || last.Phase == movestore.Ended) {
			last = m
		}
	}
	return last
}

func (s *survey) underWay(pv string) *movestore.Status {
	if m := s.lastMove(pv); m != nil && m.Phase != movestore.Ended {
		return m
	}
	return nil
}
