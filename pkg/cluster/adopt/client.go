package adopt

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/cluster/nodes"
	"github.com/localpath-csi/localpath-csi/pkg/cluster/rebind"
)

func (m *Migration) configMaps() typedcorev1.ConfigMapInterface {
	return m.Kube.CoreV1().ConfigMaps(nodes.Namespace)
}

// rebinder has no claims, which only the controller's side of rebind needs.
func (m *Migration) rebinder() rebind.Cluster {
	return rebind.Cluster{
		Journals: objects[*corev1.ConfigMap]{m.configMaps()},
		Volumes:  objects[*corev1.PersistentVolume]{m.Kube.CoreV1().PersistentVolumes()},
	}
}

// objects makes rebind.Objects of a clientset's resource.
type objects[Object metav1.Object] struct {
	typed interface {
		Get(context.Context, string, metav1.GetOptions) (Object, error)
		Create(context.Context, Object, metav1.CreateOptions) (Object, error)
		Update(context.Context, Object, metav1.UpdateOptions) (Object, error)
		Delete(context.Context, string, metav1.DeleteOptions) error
	}
}

func (o objects[Object]) Get(ctx context.Context, name string) (Object, error) {
	return o.typed.Get(ctx, name, metav1.GetOptions{})
}

func (o objects[Object]) Create(ctx context.Context, object Object) error {
	_, err := o.typed.Create(ctx, object, metav1.CreateOptions{})
	return err
}

func (o objects[Object]) Update(ctx context.Context, object Object) error {
	_, err := o.typed.Update(ctx, object, metav1.UpdateOptions{})
	return err
}

func (o objects[Object]) Delete(ctx context.Context, object Object) error {
	return o.typed.Delete(ctx, object.GetName(), ifUnchanged(object))
}

func ifUnchanged(object metav1.Object) metav1.DeleteOptions {
	return metav1.DeleteOptions{Preconditions: &metav1.Preconditions{UID: new(object.GetUID()), ResourceVersion: new(object.GetResourceVersion())}}
}
