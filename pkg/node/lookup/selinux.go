package lookup

import (
	"context"
	"crypto/sha256"
	"fmt"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"

	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

var _ engine.SELinuxCluster = Cluster{}

// PodLevels implements engine.SELinuxCluster.
func (c Cluster) PodLevels(ctx context.Context) (map[string]string, error) {
	pods, err := c.Client.Pods(metav1.NamespaceAll).List(ctx, metav1.ListOptions{
		FieldSelector: fields.OneTermEqualSelector("spec.nodeName", c.Node).String(),
	})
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
	warner := Warner{client: c.Client, node: c.Node}
	about, err := warner.subject(ctx, warning{trouble: trouble{Volume: v.ID}, pv: v.Name})
	if err != nil {
		return err
	}
	return Warn(ctx, c.Client, sha256.Sum256(fmt.Append(nil, about.UID, reason, message)), about, reason, message)
}
