package lookup

import (
	"cmp"
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"

	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/node/events"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

var (
	_ engine.PodCluster     = Cluster{}
	_ engine.SELinuxCluster = Cluster{}
)

// PodUsers implements engine.PodCluster. It lists, since a node may not get pods.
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
	for _, container := range schedule.LongRunning(pod) {
		if slices.ContainsFunc(container.VolumeMounts, func(m corev1.VolumeMount) bool { return claims[m.Name] }) {
			own := cmp.Or(container.SecurityContext, &corev1.SecurityContext{})
			users = append(users, *cmp.Or(own.RunAsUser, shared.RunAsUser, new(int64(engine.ImageUser))))
		}
	}
	return users
}

// PodLevels implements engine.SELinuxCluster.
func (c Cluster) PodLevels(ctx context.Context) (map[string]string, error) {
	pods, err := c.Client.Pods(kube.AllNamespaces).List(ctx,
		metav1.ListOptions{FieldSelector: "spec.nodeName=" + c.Node})
	if err != nil {
		return nil, err
	}
	levels := map[string]string{}
	for i := range pods.Items {
		levels[string(pods.Items[i].UID)] = pvinfo.SELinuxLevel(&pods.Items[i])
	}
	return levels, nil
}

// WarnClaim implements engine.SELinuxCluster.
func (c Cluster) WarnClaim(ctx context.Context, v *volume.Volume, reason, message string) error {
	about, err := events.BoundClaim(ctx, c.Client, v.Name, v.ID)
	if err != nil {
		return err
	}
	return c.Client.Raise(ctx, kube.NewWarning(about, reason, message, about.UID, reason, message))
}
