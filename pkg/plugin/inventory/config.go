package inventory

import (
	"cmp"
	"context"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/config"
)

// Where the driver's configuration is kept.
const (
	ConfigMapName = "localpath-config"
	ConfigKey     = "config.json"
	NodeDaemonSet = "localpath-csi-node"
)

// Config reads what the nodes are told to serve: the ConfigMap, or else their flags.
func (c Cluster) Config(ctx context.Context) (*config.Config, error) {
	stored, err := c.Kube.CoreV1().ConfigMaps(v1alpha1.Namespace).Get(ctx, ConfigMapName, metav1.GetOptions{})
	if err == nil {
		return config.ParseLenient([]byte(stored.Data[ConfigKey]))
	}
	if !apierrors.IsNotFound(err) {
		return nil, err
	}
	set, err := c.Kube.AppsV1().DaemonSets(v1alpha1.Namespace).Get(ctx, NodeDaemonSet, metav1.GetOptions{})
	if err != nil {
		return nil, err
	}
	if given := FlagValues(set.Spec.Template.Spec, "--config-json"); given != nil {
		return config.ParseLenient([]byte(given[len(given)-1]))
	}
	return config.Everywhere(FlagValues(set.Spec.Template.Spec, "--data-dir"))
}

// ClassShare is the sharedFileSystemPath of one of the driver's classes, or empty if its volumes are not shared.
func ClassShare(c *config.Config, class *storagev1.StorageClass) string {
	return c.ClassShare(cmp.Or(class.Parameters["storageClassConfig"], class.Name))
}

// FlagValues lists what a pod's containers are given for a flag. The kubelet passes $$ on as $.
func FlagValues(pod corev1.PodSpec, flag string) (values []string) {
	for _, container := range pod.Containers {
		for i, arg := range container.Args {
			if value, found := strings.CutPrefix(arg, flag+"="); found || i > 0 && container.Args[i-1] == flag {
				values = append(values, strings.ReplaceAll(value, "$$", "$"))
			}
		}
	}
	return values
}
