package lookup

import (
	"cmp"
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"

	"github.com/localpath-csi/localpath-csi/pkg/engine"
)

var _ engine.PodCluster = Cluster{}

// PodUsers implements engine.PodCluster. It lists, since that is the right which a node has.
func (c Cluster) PodUsers(ctx context.Context, namespace, name string) ([]int64, error) {
	selector := fields.SelectorFromSet(fields.Set{"metadata.name": name, "spec.nodeName": c.Node})
	pods, err := c.Client.Pods(namespace).List(ctx, metav1.ListOptions{FieldSelector: selector.String()})
	if err != nil || len(pods.Items) == 0 {
		return nil, err
	}
	return usersOfClaims(&pods.Items[0].Spec), nil
}

func usersOfClaims(pod *corev1.PodSpec) (users []int64) {
	claims := map[string]bool{}
	for _, v := range pod.Volumes {
		claims[v.Name] = v.PersistentVolumeClaim != nil || v.Ephemeral != nil
	}
	shared := cmp.Or(pod.SecurityContext, &corev1.PodSecurityContext{})
	sidecars := slices.DeleteFunc(slices.Clone(pod.InitContainers), func(c corev1.Container) bool {
		return c.RestartPolicy == nil || *c.RestartPolicy != corev1.ContainerRestartPolicyAlways
	})
	for _, container := range append(sidecars, pod.Containers...) {
		if slices.ContainsFunc(container.VolumeMounts, func(m corev1.VolumeMount) bool { return claims[m.Name] }) {
			own := cmp.Or(container.SecurityContext, &corev1.SecurityContext{})
			users = append(users, *cmp.Or(own.RunAsUser, shared.RunAsUser, new(int64(engine.ImageUser))))
		}
	}
	return users
}
