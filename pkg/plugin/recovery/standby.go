package recovery

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

func (item *Item) isStandby() bool { return item.record.Moving == volume.Standby }

// decideStandby puts a standby in service only if a person has named it, and nothing leads to its volume.
func (s *clusterState) decideStandby(item *Item) {
	v, pv := item.record, s.PVByName[item.Volume]
	if pv == nil && v.Source != "" {
		pv = s.byID[v.Source]
	}
	if pv != nil {
		s.decideStandbyOf(item, pv)
		return
	}
	if !inventory.IsWhole(v.Standby) {
		item.skip("It is a standby that never became whole. To erase it:").suggestRemoval()
		return
	}
	about := "It is a standby, as of " + v.Standby.Instant.UTC().Format(time.RFC3339)
	primary := slices.IndexFunc(s.records, func(r inventory.Record) bool {
		return r.ID == v.Source || r.PVName() == v.PVName()
	})
	switch hidden := s.mayHide(v.Source); {
	case primary >= 0:
		item.skip("%s, and node %s has the volume itself.", about, s.records[primary].Node)
	case hidden != "":
		item.skip("%s, and the volume itself may be on %s.", about, hidden)
	case !item.chosen:
		item.skip("%s. The volume itself has newer data, and may be on a node that has not joined yet. If it is lost, "+
			"run the first command. To erase this copy, run the second:", about).suggestByName()
		item.suggestRemoval()
	default:
		s.decideWithoutPV(item)
	}
}

// decideStandbyOf says nothing while the PV's own volume is there.
func (s *clusterState) decideStandbyOf(item *Item, pv *corev1.PersistentVolume) {
	there := slices.ContainsFunc(s.records, func(r inventory.Record) bool { return r.ID == pvinfo.ID(pv) })
	_, node := s.index.Node(pv)
	a, current := pvinfo.Assignment(pv)
	switch claim := s.claimOf(pv); {
	case there && item.chosen:
		item.skip("It is a standby of PV %s, whose volume is there.", pv.Name)
	case there || !inventory.IsWhole(item.record.Standby):
	case claim != nil && current && a.Node == item.Node:
		item.skip("It is the standby of PV %s. If that has lost its volume on node %s, put this copy in its place:",
			pv.Name, node).suggest("localpath failover %s -n %s", claim.Name, claim.Namespace)
	default:
		item.skip("It was a standby of PV %s, which leads to node %s. "+
			"If that node is gone for good, `forget` it and run this again.", pv.Name, node)
	}
}

// mayHide names a place that cannot be looked at and may have a volume, with the way to rule it out.
func (s *clusterState) mayHide(id volume.ID) string {
	for _, u := range s.unreachable {
		if !s.isGivenUp(u.Node) {
			return "node " + u.Node + ", which does not answer: bring that back, or delete its Node"
		}
	}
	for _, d := range s.disks {
		if d.State == nodeapi.DiskOffline && id.Valid() && d.ID == id.Disk() {
			return fmt.Sprintf("the offline disk %s of node %s: mount that, or replace it", d.Path, d.Node)
		}
	}
	return ""
}

func (s *clusterState) isGivenUp(name string) bool {
	node := s.node(name)
	return node == nil || node.Annotations[v1alpha1.ForgottenAnnotation] != ""
}

// checkNoStandby refuses to free a claim that could still fail over.
func (f *ForgetPlan) checkNoStandby(ctx context.Context) error {
	s := f.state
	var refusals []error
	for _, v := range f.Volumes {
		if v.claim == nil {
			continue
		}
		standby, err := s.cluster.StandbyOf(ctx, v.pv)
		if err != nil {
			return fmt.Errorf("cannot tell whether claim %s has a standby: %w", v.Claim, err)
		}
		failover := fmt.Sprintf("`kubectl localpath failover %s -n %s`", v.Claim.Name, v.Claim.Namespace)
		seen := slices.ContainsFunc(s.standbys, func(r inventory.Record) bool {
			return r.Node == standby.Node && r.Source == standby.Volume && inventory.IsWhole(r.Standby)
		})
		switch {
		case seen:
			refusals = append(refusals, fmt.Errorf("claim %s has a whole standby on node %s: run %s first",
				v.Claim, standby.Node, failover))
		case standby.Report.Whole && s.isUnreachable(standby.Node) && !s.isGivenUp(standby.Node):
			refusals = append(refusals, fmt.Errorf("claim %s has a whole standby on node %s, which does not answer: "+
				"bring that back and run %s, or delete its Node if it is gone too", v.Claim, standby.Node, failover))
		}
	}
	return errors.Join(refusals...)
}
