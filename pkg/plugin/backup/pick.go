package backup

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const defaultClassMark = "storageclass.kubernetes.io/is-default-class"

type class struct {
	*storagev1.StorageClass
	parsed volume.Class
}

func pickClass(ctx context.Context, c inventory.Cluster, r Request) (best class, err error) {
	all, err := c.Kube.StorageV1().StorageClasses().List(ctx, metav1.ListOptions{})
	if err != nil {
		return best, err
	}
	bestScore := -1
	for i := range all.Items {
		candidate := &all.Items[i]
		if candidate.Provisioner != volume.DriverName || r.Class != "" && candidate.Name != r.Class {
			continue
		}
		parsed, err := volume.ParseClass(candidate.Parameters)
		alike := parsed.Hard == r.Label.Hard
		if err == nil {
			parsed, err = parsed.WithAccess(r.Label.Block, "")
		}
		if err != nil && r.Class != "" {
			return best, fmt.Errorf("class %s: %w", r.Class, err)
		}
		score := 0
		for _, good := range []bool{
			alike, candidate.Annotations[defaultClassMark] == "true", len(candidate.AllowedTopologies) == 0,
		} { // the weightiest first
			if score *= 2; good {
				score++
			}
		}
		if err == nil && (score > bestScore || score == bestScore && len(candidate.Parameters) < len(best.Parameters)) {
			best, bestScore = class{candidate, parsed}, score
		}
	}
	switch {
	case bestScore >= 0:
		return best, nil
	case r.Class != "":
		return best, fmt.Errorf("%s has no class %q: see `kubectl get storageclass`", volume.DriverName, r.Class)
	}
	return best, fmt.Errorf("%s has no class for such a volume: see `kubectl get storageclass`", volume.DriverName)
}

// pickNode takes the node with the most room for the class. Unless it was named, it must be open to any pod.
func pickNode(ctx context.Context, c inventory.Cluster, class class, size int64) (best string, err error) {
	disks, err := c.Disks(ctx)
	if err != nil {
		return "", err
	}
	if c.Node != "" && len(disks.Unreachable) > 0 {
		return "", fmt.Errorf("node %s is unreachable: %s", c.Node, disks.Unreachable[0].Reason)
	}
	all, err := c.Kube.CoreV1().Nodes().List(ctx, metav1.ListOptions{})
	if err != nil {
		return "", err
	}
	eligible := map[string]bool{}
	for i := range all.Items {
		node := &all.Items[i]
		eligible[node.Name] = class.allows(node) && (c.Node != "" || takesPods(node))
	}
	most := int64(-1)
	for _, d := range disks.Items {
		room := d.Free
		if class.parsed.Hard {
			room = d.Room
		}
		if eligible[d.Node] && d.State == nodeapi.DiskOnline &&
			(class.parsed.NodePath == "" || class.parsed.NodePath == d.Path) && room > most {
			best, most = d.Node, room
		}
	}
	switch {
	case best == "" && c.Node != "":
		return "", fmt.Errorf("node %s has no online disk that class %s allows: see `kubectl localpath disks`",
			c.Node, class.Name)
	case best == "":
		return "", fmt.Errorf("no node without a cordon or taint has an online disk that class %s allows: "+
			"see `kubectl localpath disks`, and name one with --node", class.Name)
	case class.parsed.Hard && most < size:
		return "", fmt.Errorf("the volume needs %s, and node %s has room for %s: see `kubectl localpath disks`",
			volume.FormatBytes(size), best, volume.FormatBytes(most))
	}
	return best, nil
}

func (c class) allows(node *corev1.Node) bool {
	return len(c.AllowedTopologies) == 0 ||
		slices.ContainsFunc(c.AllowedTopologies, func(term corev1.TopologySelectorTerm) bool {
			return !slices.ContainsFunc(term.MatchLabelExpressions,
				func(wanted corev1.TopologySelectorLabelRequirement) bool {
					value, set := node.Labels[wanted.Key]
					return !set || !slices.Contains(wanted.Values, value)
				})
		})
}

func takesPods(node *corev1.Node) bool {
	return !node.Spec.Unschedulable &&
		!slices.ContainsFunc(node.Spec.Taints, func(taint corev1.Taint) bool {
			return taint.Effect != corev1.TaintEffectPreferNoSchedule
		})
}
