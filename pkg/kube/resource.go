package kube

import (
	"context"
	"encoding/json"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
)

// Resource is the objects of one kind. It does the job of client-go's gentype, which would also link OpenAPI.
type Resource[Object object, List runtime.Object] struct {
	client            rest.Interface
	plural, namespace string
	newObject         func() Object
	newList           func() List
}

type object interface {
	runtime.Object
	metav1.Object
}

type pointerTo[T any] interface {
	*T
	runtime.Object
}

func resource[O, L any, Object interface {
	pointerTo[O]
	object
}, List pointerTo[L]](
	client rest.Interface, plural, namespace string,
) Resource[Object, List] {
	return Resource[Object, List]{
		client, plural, namespace, func() Object { return new(O) }, func() List { return new(L) },
	}
}

func (r Resource[Object, List]) at(request *rest.Request) *rest.Request {
	return request.UseProtobufAsDefault().NamespaceIfScoped(r.namespace, r.namespace != "").Resource(r.plural)
}

// Get reads one object.
func (r Resource[Object, List]) Get(ctx context.Context, name string) (Object, error) {
	object := r.newObject()
	return object, r.at(r.client.Get()).Name(name).Do(ctx).Into(object)
}

// List reads the objects that options select.
func (r Resource[Object, List]) List(ctx context.Context, options metav1.ListOptions) (List, error) {
	list := r.newList()
	return list, r.selecting(options).Do(ctx).Into(list)
}

func (r Resource[Object, List]) selecting(options metav1.ListOptions) *rest.Request {
	return r.at(r.client.Get()).SpecificallyVersionedParams(&options, metav1.ParameterCodec, metav1.SchemeGroupVersion)
}

// Create adds an object.
func (r Resource[Object, List]) Create(ctx context.Context, object Object) error {
	return r.at(r.client.Post()).Body(object).Do(ctx).Error()
}

// Update replaces an object, unless it has changed since it was read, and gives it its new resourceVersion.
func (r Resource[Object, List]) Update(ctx context.Context, object Object) error {
	return r.put(ctx, object)
}

// UpdateStatus is Update for an object's status.
func (r Resource[Object, List]) UpdateStatus(ctx context.Context, object Object) error {
	return r.put(ctx, object, "status")
}

func (r Resource[Object, List]) put(ctx context.Context, object Object, subresource ...string) error {
	stored := r.newObject()
	request := r.at(r.client.Put()).Name(object.GetName()).SubResource(subresource...).Body(object)
	if err := request.Do(ctx).Into(stored); err != nil {
		return err
	}
	object.SetResourceVersion(stored.GetResourceVersion())
	return nil
}

// SetStatus replaces the status of a custom resource, whatever it is now.
func (r Resource[Object, List]) SetStatus(ctx context.Context, name string, status any) error {
	patch := []map[string]any{{"op": "add", "path": "/status", "value": status}}
	return r.patch(ctx, name, types.JSONPatchType, patch, "status")
}

func (r Resource[Object, List]) patch(
	ctx context.Context, name string, kind types.PatchType, patch any, subresource ...string,
) error {
	body, err := json.Marshal(patch)
	if err != nil {
		return err
	}
	return r.at(r.client.Patch(kind)).Name(name).SubResource(subresource...).Body(body).Do(ctx).Error()
}

// IgnoreNotFound gives nil for the error of a missing object, and otherwise err.
func IgnoreNotFound(err error) error {
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}

// IgnoreExists gives nil for the error of an object that exists already, and otherwise err.
func IgnoreExists(err error) error {
	if apierrors.IsAlreadyExists(err) {
		return nil
	}
	return err
}

// IsStale reports whether err says that an object is missing, or has changed since it was read.
func IsStale(err error) bool { return apierrors.IsNotFound(err) || apierrors.IsConflict(err) }

// Delete deletes an object, unless it has changed since it was read.
func (r Resource[Object, List]) Delete(ctx context.Context, object Object) error {
	unchanged := &metav1.Preconditions{UID: new(object.GetUID()), ResourceVersion: new(object.GetResourceVersion())}
	options := &metav1.DeleteOptions{Preconditions: unchanged}
	return r.at(r.client.Delete()).Name(object.GetName()).Body(options).Do(ctx).Error()
}

// Label sets some labels of an object, unless it has changed since it was read.
func (r Resource[Object, List]) Label(ctx context.Context, object metav1.Object, labels map[string]string) error {
	return r.patchMetadata(ctx, object, "labels", labels)
}

// RemoveFinalizer removes one finalizer of an object, unless the object has changed since it was read.
func (r Resource[Object, List]) RemoveFinalizer(ctx context.Context, object metav1.Object, finalizer string) error {
	rest := slices.DeleteFunc(slices.Clone(object.GetFinalizers()), func(f string) bool { return f == finalizer })
	return r.patchMetadata(ctx, object, "finalizers", rest)
}

func (r Resource[Object, List]) patchMetadata(ctx context.Context, of metav1.Object, field string, value any) error {
	metadata := map[string]any{"resourceVersion": of.GetResourceVersion(), field: value}
	return r.patch(ctx, of.GetName(), types.MergePatchType, map[string]any{"metadata": metadata})
}

// Annotate sets one annotation of an object, through a subresource if one is given.
func (r Resource[Object, List]) Annotate(ctx context.Context, name, key, value string, subresource ...string) error {
	metadata := map[string]any{"annotations": map[string]string{key: value}}
	return r.patch(ctx, name, types.MergePatchType, map[string]any{"metadata": metadata}, subresource...)
}

// Nominate names the node that the scheduler tries first for a pod, unless the pod has changed since it was read.
func (r Resource[Object, List]) Nominate(ctx context.Context, pod metav1.Object, node string) error {
	return r.patch(ctx, pod.GetName(), types.MergePatchType, map[string]map[string]string{
		"metadata": {"resourceVersion": pod.GetResourceVersion()}, "status": {"nominatedNodeName": node},
	}, "status")
}

// Remove deletes an object in whatever state it is, unless another has taken its name. A nil grace is the object's own.
func (r Resource[Object, List]) Remove(ctx context.Context, object metav1.Object, graceSeconds *int64) error {
	options := &metav1.DeleteOptions{
		Preconditions: &metav1.Preconditions{UID: new(object.GetUID())}, GracePeriodSeconds: graceSeconds,
	}
	return r.at(r.client.Delete()).Name(object.GetName()).Body(options).Do(ctx).Error()
}

// Evict asks the eviction API to delete a pod. Its body is written by hand, since the policy API would be linked for
// one type.
func (r Resource[Object, List]) Evict(ctx context.Context, pod metav1.Object, dryRun bool) error {
	options := metav1.DeleteOptions{Preconditions: &metav1.Preconditions{UID: new(pod.GetUID())}}
	if dryRun {
		options.DryRun = []string{metav1.DryRunAll}
	}
	body, err := json.Marshal(map[string]any{
		"apiVersion": "policy/v1", "kind": "Eviction", "metadata": map[string]string{"name": pod.GetName()},
		"deleteOptions": options,
	})
	if err != nil {
		return err
	}
	// A refusal may say when to try again, and the client would wait for that.
	request := r.at(r.client.Post()).Name(pod.GetName()).SubResource("eviction").MaxRetries(0)
	return request.SetHeader("Content-Type", runtime.ContentTypeJSON).Body(body).Do(ctx).Error()
}
