package adopt

import (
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
		Journals: rebind.Typed[*corev1.ConfigMap]{Client: m.configMaps()},
		Volumes:  rebind.Typed[*corev1.PersistentVolume]{Client: m.Kube.CoreV1().PersistentVolumes()},
	}
}

func ifUnchanged(object metav1.Object) metav1.DeleteOptions {
	return metav1.DeleteOptions{Preconditions: &metav1.Preconditions{UID: new(object.GetUID()), ResourceVersion: new(object.GetResourceVersion())}}
}
