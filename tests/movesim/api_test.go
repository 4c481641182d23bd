package movesim

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
)

type object[T any] interface {
	metav1.Object
	DeepCopy() T
}

// table is the API server's objects of one kind.
type table[T object[T]] map[string]T

func (t table[T]) put(w *world, o T) {
	w.serial++
	w.changed.send()
	o.SetResourceVersion(strconv.Itoa(w.serial))
	if o.GetUID() == "" {
		o.SetUID(types.UID("uid-" + o.GetResourceVersion()))
		o.SetCreationTimestamp(metav1.Now())
	}
	t[o.GetName()] = o
	if o.GetDeletionTimestamp() != nil && len(o.GetFinalizers()) == 0 {
		delete(t, o.GetName())
	}
}

func (t table[T]) sorted() (all []T) {
	for _, name := range slices.Sorted(maps.Keys(t)) {
		all = append(all, t[name])
	}
	return all
}

// remove does what `kubectl delete` would.
func (t table[T]) remove(w *world, names ...string) {
	for _, name := range names {
		if o, exists := t[name]; exists {
			o.SetDeletionTimestamp(new(metav1.Now()))
			t.put(w, o)
		}
	}
}

func (t table[T]) names() []string { return slices.Sorted(maps.Keys(t)) }

func values[V any, T interface {
	*V
	object[T]
}](t table[T]) (all []V) {
	for _, o := range t.sorted() {
		all = append(all, *o.DeepCopy())
	}
	return all
}

func notFound(name string) error { return apierrors.NewNotFound(schema.GroupResource{}, name) }

// current takes an empty resourceVersion for any.
func (t table[T]) current(name string, uid types.UID, version string) (T, error) {
	found, exists := t[name]
	if !exists {
		return found, notFound(name)
	}
	if found.GetUID() != uid || version != "" && found.GetResourceVersion() != version {
		return found, apierrors.NewConflict(schema.GroupResource{}, name, errors.New("changed"))
	}
	return found, nil
}

// client is one process's way to a table.
type client[T object[T]] struct {
	*process
	table table[T]
}

func (c client[T]) Get(ctx context.Context, name string) (found T, err error) {
	err = c.read(ctx, func() error {
		stored, exists := c.table[name]
		if !exists {
			return notFound(name)
		}
		found = stored.DeepCopy()
		return nil
	})
	return found, err
}

func (c client[T]) Create(ctx context.Context, o T) error {
	return c.write(ctx, func() error {
		if _, exists := c.table[o.GetName()]; exists {
			return apierrors.NewAlreadyExists(schema.GroupResource{}, o.GetName())
		}
		c.table.put(c.w, o.DeepCopy())
		return nil
	})
}

// Update leaves the status as it is, where that is a subresource.
func (c client[T]) Update(ctx context.Context, o T) error {
	return c.replace(ctx, o, func(stored T) T { return withStatus(o, stored) })
}

func (c client[T]) UpdateStatus(ctx context.Context, o T) error {
	return c.replace(ctx, o, func(stored T) T { return withStatus(stored, o) })
}

func (c client[T]) replace(ctx context.Context, o T, next func(stored T) T) error {
	return c.write(ctx, func() error {
		stored, err := c.table.current(o.GetName(), o.GetUID(), o.GetResourceVersion())
		if err == nil {
			c.table.put(c.w, next(stored))
			o.SetResourceVersion(strconv.Itoa(c.w.serial))
		}
		return err
	})
}

func withStatus[T object[T]](o, from T) T {
	o = o.DeepCopy()
	switch o := any(o).(type) {
	case *v1alpha1.VolumeMove:
		o.Status = any(from.DeepCopy()).(*v1alpha1.VolumeMove).Status //nolint:errcheck // both are a T
	case *v1alpha1.VolumeReplacement:
		o.Status = any(from.DeepCopy()).(*v1alpha1.VolumeReplacement).Status //nolint:errcheck // both are a T
	}
	return o
}

func (c client[T]) Delete(ctx context.Context, o T) error {
	return c.write(ctx, func() error {
		found, err := c.table.current(o.GetName(), o.GetUID(), o.GetResourceVersion())
		if err == nil {
			found.SetDeletionTimestamp(new(metav1.Now()))
			c.table.put(c.w, found)
		}
		return err
	})
}

func (c client[T]) each(ctx context.Context, visit func(T)) error {
	return c.read(ctx, func() error {
		for _, o := range c.table.sorted() {
			visit(o.DeepCopy())
		}
		return nil
	})
}

type configMaps struct{ client[*corev1.ConfigMap] }

func (p *process) configMaps() configMaps {
	return configMaps{client[*corev1.ConfigMap]{p, p.w.configMaps}}
}

func (c configMaps) List(ctx context.Context, options metav1.ListOptions) (*corev1.ConfigMapList, error) {
	list := &corev1.ConfigMapList{}
	return list, c.each(ctx, func(o *corev1.ConfigMap) {
		if metav1.HasLabel(o.ObjectMeta, options.LabelSelector) {
			list.Items = append(list.Items, *o)
		}
	})
}

type moves struct{ client[*v1alpha1.VolumeMove] }

func (c moves) List(ctx context.Context, _ metav1.ListOptions) (*v1alpha1.VolumeMoveList, error) {
	list := &v1alpha1.VolumeMoveList{}
	return list, c.each(ctx, func(o *v1alpha1.VolumeMove) { list.Items = append(list.Items, *o) })
}

type replacements struct{ client[*pvswap.Replacement] }

func (c replacements) List(ctx context.Context, _ metav1.ListOptions) (*v1alpha1.VolumeReplacementList, error) {
	list := &v1alpha1.VolumeReplacementList{}
	return list, c.each(ctx, func(o *pvswap.Replacement) { list.Items = append(list.Items, *o) })
}

func (p *process) store() movestore.Store {
	return movestore.Store{Moves: moves{client[*v1alpha1.VolumeMove]{p, p.w.volumeMoves}}, ConfigMaps: p.configMaps()}
}

func (p *process) swaps() pvswap.Store {
	return pvswap.Store{
		Replacements: replacements{client[*pvswap.Replacement]{p, p.w.replacements}},
		ConfigMaps:   p.configMaps(), Volumes: p.volumes(), Moves: p.store().Moves,
		Claims: func(string) kube.Objects[*corev1.PersistentVolumeClaim] {
			return client[*corev1.PersistentVolumeClaim]{p, p.w.claims}
		},
	}
}

type volumes struct {
	client[*corev1.PersistentVolume]
}

func (p *process) volumes() volumes { return volumes{client[*corev1.PersistentVolume]{p, p.w.pvs}} }

func (c volumes) List(ctx context.Context, _ metav1.ListOptions) (*corev1.PersistentVolumeList, error) {
	list := &corev1.PersistentVolumeList{}
	return list, c.each(ctx, func(o *corev1.PersistentVolume) { list.Items = append(list.Items, *o) })
}

type pods struct{ client[*corev1.Pod] }

func (c pods) List(ctx context.Context, options metav1.ListOptions) (*corev1.PodList, error) {
	list := &corev1.PodList{}
	return list, c.each(ctx, func(o *corev1.Pod) {
		if strings.HasPrefix(options.FieldSelector, "spec.nodeName="+o.Spec.NodeName+",") {
			list.Items = append(list.Items, *o)
		}
	})
}

func (c pods) Evict(ctx context.Context, pod metav1.Object, dryRun bool) error {
	return c.write(ctx, func() error {
		if c.w.budgetSpent {
			err := apierrors.NewTooManyRequests("Cannot evict pod as it would violate the pod's disruption budget.", 0)
			err.ErrStatus.Details.Causes = []metav1.StatusCause{
				{Message: "The disruption budget quorum needs 1 healthy pods and has 1 currently"},
			}
			return err
		}
		if dryRun {
			return nil
		}
		return c.terminate(pod)
	})
}

func (c pods) Remove(ctx context.Context, pod metav1.Object, graceSeconds *int64) error {
	return c.write(ctx, func() error {
		if _, running := c.w.mounts[pod.GetUID()]; running && graceSeconds != nil {
			c.w.t.Error("a pod with a mount was deleted by force")
		}
		err := c.terminate(pod)
		if err == nil && graceSeconds != nil {
			delete(c.table, pod.GetName())
		}
		return err
	})
}

// terminate leaves the pod for its kubelet to remove.
func (c pods) terminate(pod metav1.Object) error {
	found, err := c.table.current(pod.GetName(), pod.GetUID(), "")
	if err == nil && found.DeletionTimestamp == nil {
		found.DeletionTimestamp = new(metav1.Now())
	}
	return err
}
