package movestore

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/nodeexec"
)

// New reaches the moves of a cluster through a clientset.
func New(client kubernetes.Interface) Cluster {
	typed := client.CoreV1().ConfigMaps(nodeexec.Namespace)
	return Cluster{Journals: configMaps{pvswap.Typed[*corev1.ConfigMap]{Client: typed}, typed}}
}

type configMaps struct {
	pvswap.Objects[*corev1.ConfigMap]
	typed typedcorev1.ConfigMapInterface
}

func (c configMaps) List(ctx context.Context, options metav1.ListOptions) (*corev1.ConfigMapList, error) {
	return c.typed.List(ctx, options)
}
