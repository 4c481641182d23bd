package pvswap

import (
	"context"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Typed makes Objects of a clientset's resource.
type Typed[Object metav1.Object] struct {
	Client interface {
		Get(context.Context, string, metav1.GetOptions) (Object, error)
		Create(context.Context, Object, metav1.CreateOptions) (Object, error)
		Update(context.Context, Object, metav1.UpdateOptions) (Object, error)
		Delete(context.Context, string, metav1.DeleteOptions) error
	}
}

// Get reads one object.
func (t Typed[Object]) Get(ctx context.Context, name string) (Object, error) {
	return t.Client.Get(ctx, name, metav1.GetOptions{})
}

// Create adds an object.
func (t Typed[Object]) Create(ctx context.Context, object Object) error {
	_, err := t.Client.Create(ctx, object, metav1.CreateOptions{})
	return err
}

// Update replaces an object, unless it has changed since it was read.
func (t Typed[Object]) Update(ctx context.Context, object Object) error {
	_, err := t.Client.Update(ctx, object, metav1.UpdateOptions{})
	return err
}

// Delete deletes an object, unless it has changed since it was read.
func (t Typed[Object]) Delete(ctx context.Context, object Object) error {
	unchanged := &metav1.Preconditions{UID: new(object.GetUID()), ResourceVersion: new(object.GetResourceVersion())}
	return t.Client.Delete(ctx, object.GetName(), metav1.DeleteOptions{Preconditions: unchanged})
}
