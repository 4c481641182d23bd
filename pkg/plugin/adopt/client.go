package adopt

import (
	"crypto/sha256"
	"fmt"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/nodeexec"
)

func (m *Migration) configMaps() typedcorev1.ConfigMapInterface {
	return m.Kube.CoreV1().ConfigMaps(nodeexec.Namespace)
}

func (m *Migration) swaps() pvswap.Store { return pvswap.New(m.API, v1alpha1.Namespace) }

// objectName puts a prefix before another object's name, and shortens the result with a hash if it is too long.
func objectName(prefix, object string) string {
	name := prefix + object
	if len(name) <= validation.DNS1123SubdomainMaxLength {
		return name
	}
	return fmt.Sprintf("%s-%.16x", strings.TrimRight(name[:200], ".-"), sha256.Sum256([]byte(object)))
}

func ifUnchanged(object metav1.Object) metav1.DeleteOptions {
	return metav1.DeleteOptions{
		Preconditions: &metav1.Preconditions{
			UID: new(object.GetUID()), ResourceVersion: new(object.GetResourceVersion()),
		},
	}
}
