package recovery

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
)

const (
	controllerTimeout = 3 * time.Minute
	parallelWrites    = 16
)

// Apply carries the plan out. Each item says how it ended, and the error is only ctx's.
func (p *Plan) Apply(ctx context.Context) error {
	// Pods go last, so that one with several claims finds them all on the new node.
	for _, step := range []func(context.Context, *Item) error{p.state.bind, p.state.freePods} {
		_ = each(ctx, p.Items, func(ctx context.Context, item *Item) error {
			if item.Action != Skip && item.Error == "" {
				if err := step(ctx, item); err != nil {
					item.Error = err.Error()
				}
			}
			return nil
		})
	}
	_ = each(ctx, p.Snapshots, p.state.makeSnapshot)
	return ctx.Err()
}

func (s *clusterState) bind(ctx context.Context, item *Item) error {
	if item.record.Moving != "" {
		if err := s.cluster.Nodes.Run(ctx, item.Node, nil, nil, "keep-copy", string(item.ID)); err != nil {
			return err
		}
	}
	switch item.Action {
	case Rebind:
		return s.replacePV(ctx, item)
	case Create:
		if err := s.ensureNamespace(ctx, item.Claim.Namespace); err != nil {
			return err
		}
		return item.create.Apply(ctx)
	default:
		if !item.record.Left {
			return nil
		}
		return s.cluster.Nodes.Run(ctx, item.record.Via, nil, nil, "assign", string(item.ID), item.Claim.String())
	}
}

func (s *clusterState) freePods(ctx context.Context, item *Item) error {
	err := each(ctx, item.Pods, s.deletePod)
	item.Done = err == nil
	return err
}

func (s *clusterState) ensureNamespace(ctx context.Context, name string) error {
	namespaces := s.cluster.Kube.CoreV1().Namespaces()
	_, err := namespaces.Get(ctx, name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		_, err = namespaces.Create(ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name}},
			metav1.CreateOptions{})
	}
	if apierrors.IsAlreadyExists(err) {
		return nil
	}
	return err
}

func (s *clusterState) replacePV(ctx context.Context, item *Item) (err error) {
	core, old := s.cluster.Kube.CoreV1(), item.pv.DeepCopy()
	if s.claimOf(old) == nil && old.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimRetain {
		// The new node would erase it at once, and its claim may have been deleted only because it seemed lost.
		old.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
		if old, err = core.PersistentVolumes().Update(ctx, old, metav1.UpdateOptions{}); err != nil {
			return err
		}
	}
	store := s.cluster.Replacements()
	replacement, err := store.Begin(ctx, v1alpha1.OperationRecover, old, item.relocated(old))
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, controllerTimeout)
	defer cancel()
	if _, err = store.Wait(ctx, replacement); errors.Is(err, context.DeadlineExceeded) {
		return fmt.Errorf("the driver's controller has not replaced the PV within %v, and does so once it runs: "+
			"see `kubectl get pods -n %s`, then run this again", controllerTimeout, v1alpha1.Namespace)
	}
	return err
}

func (item *Item) relocated(old *corev1.PersistentVolume) *corev1.PersistentVolume {
	pv := old.DeepCopy()
	pv.Spec.NodeAffinity = pvinfo.Affinity(item.Node)
	pv.Spec.CSI.VolumeAttributes = map[string]string{"path": item.record.Path, "backend": string(item.record.Backend)}
	if 0 < item.Size && item.Size < pv.Spec.Capacity.Storage().Value() { // a growth did not reach the disk
		pv.Spec.Capacity[corev1.ResourceStorage] = *resource.NewQuantity(item.Size, resource.BinarySI)
	}
	metav1.SetMetaDataAnnotation(&pv.ObjectMeta, v1alpha1.RecoveredFromAnnotation, item.From)
	delete(pv.Annotations, v1alpha1.AdoptedFromAnnotation) // an undo would send it back to the old node
	return pv
}

// Pod is a pod that a plan deletes.
type Pod struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	// Recreated is false for one that no controller makes again.
	Recreated bool `json:"recreated"`

	object *corev1.Pod
}

func (p Pod) String() string { return p.Namespace + "/" + p.Name }

func addPod(pods []Pod, pod *corev1.Pod) []Pod {
	if slices.ContainsFunc(pods, func(p Pod) bool { return p.object == pod }) {
		return pods
	}
	return append(pods, Pod{
		Namespace: pod.Namespace, Name: pod.Name, Recreated: metav1.GetControllerOf(pod) != nil, object: pod,
	})
}

// deletePod does not wait for a kubelet that is away, which would never answer.
func (s *clusterState) deletePod(ctx context.Context, pod Pod) error {
	options := sameObject(pod.object)
	if !schedule.Ready(s.node(pod.object.Spec.NodeName)) {
		options.GracePeriodSeconds = new(int64(0))
	}
	if err := ignoreGone(s.cluster.Kube.CoreV1().Pods(pod.Namespace).Delete(ctx, pod.Name, options)); err != nil {
		return fmt.Errorf("delete pod %s: %w", pod, err)
	}
	return nil
}

func sameObject(object metav1.Object) metav1.DeleteOptions {
	return metav1.DeleteOptions{Preconditions: metav1.NewUIDPreconditions(string(object.GetUID()))}
}

// ignoreGone is for a deletion under sameObject, whose conflict means that another object has the name now.
func ignoreGone(err error) error {
	if kube.IsStale(err) {
		return nil
	}
	return err
}

// each does its work for all items even if it fails for some, and gives the first failure.
func each[T any](ctx context.Context, items []T, work func(context.Context, T) error) error {
	var all errgroup.Group
	all.SetLimit(parallelWrites)
	for _, item := range items {
		all.Go(func() error { return work(ctx, item) })
	}
	return all.Wait()
}
