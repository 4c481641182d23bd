// Package recovery deals with lost nodes and clusters. A Plan binds the volumes that the disks record, where those are
// now. A ForgetPlan frees what a node has stranded. Neither erases data, and both can be interrupted and planned again.
package recovery

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/nodeexec"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// clusterState is the cluster and its disks, as they were read.
type clusterState struct {
	inventory.Objects
	cluster inventory.Cluster

	records     []inventory.Record // the whole copies
	snapshots   []inventory.Record
	standbys    []inventory.Record // whole or not; they compete with no other copy
	disks       []inventory.Disk
	unreachable []inventory.Unreachable
	busy        map[string]string // what is under way for a PV
	moves       map[string]string // the move that a PV is in
	copies      []inventory.UnfinishedCopy

	index pvinfo.Index
	byID  map[volume.ID]*corev1.PersistentVolume
}

// readCluster asks every node, whichever the user has named: any may have another copy.
func readCluster(ctx context.Context, c inventory.Cluster) (*clusterState, error) {
	c.Node = ""
	s := &clusterState{cluster: c, busy: map[string]string{}, moves: map[string]string{}}
	// Moves, replacements and copies are read before and after the rest, since one may end, or begin, meanwhile.
	for _, read := range []func(context.Context) error{s.readOperations, s.askNodes, s.readObjects, s.readOperations} {
		if err := read(ctx); err != nil {
			return nil, err
		}
	}
	return s, nil
}

func (s *clusterState) readObjects(ctx context.Context) (err error) {
	s.Objects, err = inventory.ReadObjects(ctx, s.cluster.Kube)
	s.index, s.byID = pvinfo.NewIndex(s.Nodes), map[volume.ID]*corev1.PersistentVolume{}
	for i := range s.PVs {
		s.byID[pvinfo.ID(&s.PVs[i])] = &s.PVs[i]
	}
	return err
}

func (s *clusterState) askNodes(ctx context.Context) error {
	var asking errgroup.Group
	asking.Go(func() error {
		disks, err := s.cluster.DisksAndShares(ctx)
		s.disks = disks.Items
		return err
	})
	copies, snapshots, standbys, err := s.cluster.Copies(ctx)
	s.records, s.snapshots, s.standbys, s.unreachable = copies.Items, snapshots, standbys, copies.Unreachable
	err = cmp.Or(err, asking.Wait())
	for _, u := range s.unreachable {
		if errors.Is(u.Err, nodeexec.ErrForbidden) {
			return nodeexec.ErrForbidden
		}
	}
	return err
}

func (s *clusterState) readOperations(ctx context.Context) error {
	moves, err := s.cluster.Moves().List(ctx)
	if err != nil {
		return err
	}
	replacements, err := s.cluster.Replacements().Active(ctx)
	if err != nil {
		return err
	}
	copies, err := s.cluster.UnfinishedCopies(ctx)
	if err != nil {
		return err
	}
	s.copies = append(s.copies, copies...)
	for pv, r := range replacements {
		s.busy[pv] = "the driver's controller is replacing its PV (" + string(r.Spec.Operation) + ")"
	}
	for _, m := range moves {
		for _, pv := range m.PVs {
			if !m.Ended() {
				s.busy[pv] = "it is in " + m.Name + ", from " + m.From + " to " + m.To
				s.moves[pv] = m.Name
			}
		}
	}
	return nil
}

// copyOf gives the unfinished `adopt --copy` that has a PV or a volume, or nil.
func (s *clusterState) copyOf(pv string, id volume.ID) *inventory.UnfinishedCopy {
	for i, u := range s.copies {
		if u.HasPV(pv) || u.HasVolume(id) {
			return &s.copies[i]
		}
	}
	return nil
}

// claimOf gives nil unless the very claim that a PV is bound to exists.
func (s *clusterState) claimOf(pv *corev1.PersistentVolume) *corev1.PersistentVolumeClaim {
	if claim := s.Claims[pvinfo.Claim(pv)]; claim != nil && claim.UID == pv.Spec.ClaimRef.UID &&
		claim.Spec.VolumeName == pv.Name {
		return claim
	}
	return nil
}

// node gives nil for one that is not in the cluster.
func (s *clusterState) node(name string) *corev1.Node { return inventory.FindNode(s.Nodes, name) }

func (s *clusterState) isUnreachable(node string) bool {
	return slices.ContainsFunc(s.unreachable, func(u inventory.Unreachable) bool { return u.Node == node })
}
