package inventory

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Standby is what the API server knows of a PV's standby. It is zero for a PV that is not to have one.
type Standby struct {
	v1alpha1.Assignment
	Report v1alpha1.StandbyReport // zero unless it is about this very assignment
}

// StandbyOf reads a PV's assignment, and what the node that it names has reported.
func (c Cluster) StandbyOf(ctx context.Context, pv *corev1.PersistentVolume) (s Standby, _ error) {
	assignment, current := pvinfo.Assignment(pv)
	if !current {
		return s, nil
	}
	if s.Assignment = assignment; s.Node == "" {
		return s, nil
	}
	node, err := c.API.LocalPathNodes().Get(ctx, s.Node)
	if err != nil {
		return s, kube.IgnoreNotFound(err)
	}
	if report := node.Status.Standbys[pv.Name]; report.Source == s.Volume && report.Token == s.Token {
		s.Report = report
	}
	return s, nil
}

// IsWhole reports whether a standby holds an instant of its volume.
func IsWhole(s *nodeapi.Standby) bool { return s != nil && !s.Instant.IsZero() }

// WholeCopy finds a node's whole standby of a volume, or gives nil.
func WholeCopy(held nodeapi.Inventory, of volume.ID) *nodeapi.Standby {
	for _, v := range held.Standbys {
		if v.Source == of && IsWhole(v.Standby) {
			return v.Standby
		}
	}
	return nil
}

// standbysIn marks a node's standbys with their state, so that no list takes one for a volume in service.
func standbysIn(held nodeapi.Inventory) []nodeapi.Volume {
	standbys := slices.Clone(held.Standbys)
	for i := range standbys {
		standbys[i].Moving = volume.Standby
	}
	return standbys
}

// assigned is a standby as far as its PV tells of it, or nil.
func assigned(pv *corev1.PersistentVolume) *nodeapi.Standby {
	a, current := pvinfo.Assignment(pv)
	if !current {
		return nil
	}
	return &nodeapi.Standby{Node: a.Node, MaxAgeSeconds: a.AgeSeconds, Problem: a.Problem}
}

// askStandbys fills in the standbys of the volumes whose own nodes cannot tell of them.
func (c Cluster) askStandbys(ctx context.Context, volumes []Volume) {
	var lost []*Volume
	var names []string
	for i := range volumes {
		v := &volumes[i]
		if (v.Health == Unknown || v.Health == Unavailable) && v.Standby != nil && v.Standby.Node != "" {
			lost, names = append(lost, v), append(names, v.Standby.Node)
		}
	}
	if len(lost) == 0 {
		return
	}
	slices.Sort(names)
	answers, _ := ask[nodeapi.Inventory](ctx, c, slices.Compact(names), "volumes")
	for _, v := range lost {
		s := v.Standby
		held, answered := answers[s.Node]
		if whole := WholeCopy(held, v.ID); whole != nil {
			s.Instant, s.AgeSeconds = whole.Instant, whole.AgeSeconds
			s.Late = whole.AgeSeconds > float64(s.MaxAgeSeconds)
		} else if !answered {
			s.Problem = "node " + s.Node + " does not answer"
		} else {
			s.Problem = "node " + s.Node + " has no whole copy"
		}
	}
}
