package adopt

import (
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/nodeexec"
)

func (m *Migration) configMaps() typedcorev1.ConfigMapInterface {
	return m.Kube.CoreV1().ConfigMaps(nodeexec.Namespace)
}

// rebinder has no claims, which only the controller's side of rebind needs.
func (m *Migration) rebinder() pvswap.Cluster {
	return pvswap.Cluster{
		Journals: pvswap.Typed[*corev1.ConfigMap]{Client: m.configMaps()},
		Volumes:  pvswap.Typed[*corev1.PersistentVolume]{Client: m.Kube.CoreV1().PersistentVolumes()},
	}
}

func ifUnchanged(object metav1.Object) metav1.DeleteOptions {
	return metav1.DeleteOptions{
		Preconditions: &metav1.Preconditions{
			UID: new(object.GetUID()), ResourceVersion: new(object.GetResourceVersion()),
		},
	}
}
