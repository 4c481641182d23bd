package placement

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const parallelCalls = 64

// Nodes asks the driver on a node.
type Nodes interface {
	Volumes(ctx context.Context, node string) (nodeapi.Inventory, error)
	Capacity(ctx context.Context, node string, kinds []nodeapi.VolumeKind) ([]nodeapi.KindCapacity, error)
}

// host is what one node's driver says, and what the plan has given it so far.
type host struct {
	unreachable error
	nodeapi.Inventory
	records  map[volume.ID]*nodeapi.Volume
	capacity []nodeapi.KindCapacity // one for each of the planner's kinds
	spent    map[uint64]int64       // by filesystem
}

// askNodes learns what the sources hold, and what the possible destinations would give it.
func (s *planner) askNodes(ctx context.Context, nodes Nodes, groups []*group) error {
	names := slices.DeleteFunc(s.candidates(s.To), func(name string) bool { return !schedule.Ready(s.node(name)) })
	var pvs []*corev1.PersistentVolume
	for _, g := range groups {
		pvs = slices.Concat(pvs, g.pvs, s.ephemeralVolumes(g))
		for _, m := range g.moves {
			names = append(names, m.To)
		}
	}
	if len(pvs) == 0 {
		names = nil
	}
	for _, pv := range pvs {
		names = append(names, s.nodeOf(pv))
	}
	if s.From != "" {
		names = append(names, s.From)
	}
	s.hosts = map[string]*host{}
	for _, name := range names {
		s.hosts[name] = &host{records: map[volume.ID]*nodeapi.Volume{}, spent: map[uint64]int64{}}
	}
	s.eachHost(func(name string, h *host) {
		h.Inventory, h.unreachable = nodes.Volumes(ctx, name)
		for i := range h.Volumes {
			h.records[h.Volumes[i].ID] = &h.Volumes[i]
		}
	})
	for _, pv := range pvs {
		if s.record(pv) != nil && s.kindIndex(pv) < 0 {
			s.kinds = append(s.kinds, s.kindOf(pv))
		}
	}
	s.eachHost(func(name string, h *host) {
		if h.unreachable != nil || len(s.kinds) == 0 || name == s.From {
			return
		}
		h.capacity, h.unreachable = nodes.Capacity(ctx, name, s.kinds)
		if h.unreachable == nil && len(h.capacity) != len(s.kinds) {
			h.unreachable = errors.New("its answer is incomplete")
		}
	})
	return ctx.Err()
}

func (s *planner) eachHost(ask func(name string, h *host)) {
	var calls errgroup.Group
	calls.SetLimit(parallelCalls)
	for name, h := range s.hosts {
		calls.Go(func() error { ask(name, h); return nil })
	}
	_ = calls.Wait() // each failure is in its host
}

// host is empty for a node that was not asked.
func (s *planner) host(name string) *host { return cmp.Or(s.hosts[name], &host{}) }

func (h *host) whyUnreachable() string {
	return cmp.Or(errors.Unwrap(h.unreachable), h.unreachable).Error()
}

// record is nil unless the PV's node has answered, and has the volume.
func (s *planner) record(pv *corev1.PersistentVolume) *nodeapi.Volume {
	return s.host(s.nodeOf(pv)).records[pvinfo.ID(pv)]
}

func (s *planner) kindOf(pv *corev1.PersistentVolume) nodeapi.VolumeKind {
	record := s.record(pv)
	return nodeapi.VolumeKind{
		Class: pv.Spec.StorageClassName, Parameters: record.Parameters, Block: record.Block, FSType: record.FSType,
	}
}

func (s *planner) kindIndex(pv *corev1.PersistentVolume) int {
	kind := s.kindOf(pv)
	return slices.IndexFunc(s.kinds, func(other nodeapi.VolumeKind) bool { return reflect.DeepEqual(kind, other) })
}

// ephemeralVolumes lists the ephemeral volumes of a group's pods, which are made anew, empty, where the pods go.
func (s *planner) ephemeralVolumes(g *group) (pvs []*corev1.PersistentVolume) {
	for _, u := range g.consumers {
		for _, name := range u.ephemeral {
			if pv := s.pvOf(name); pv != nil && pvinfo.ID(pv) != "" && !pvinfo.Shared(pv) {
				pvs = append(pvs, pv)
			}
		}
	}
	return pvs
}

func hard(record *nodeapi.Volume) bool { return record.Backend != volume.Dir }

// need is the room that a volume takes on its destination. A soft one that is not measured yet may be as large as it
// says.
func (s *planner) need(pv *corev1.PersistentVolume) int64 {
	switch record := s.record(pv); {
	case record == nil:
		return 0
	case hard(record):
		return record.Size
	case podOf(s.claims[s.claimOf(pv)]) != "":
		return 0
	case record.Unmeasured:
		return record.Size
	default:
		return record.Used
	}
}

// reserve gives each volume the disk with most room, as the node will. It returns what is then spent, and the least
// that is left.
func (s *planner) reserve(h *host, pvs []*corev1.PersistentVolume) (spent map[uint64]int64, left int64, lack string) {
	spent, left = maps.Clone(h.spent), int64(1)<<62
	pvs = slices.DeleteFunc(slices.Clone(pvs), func(pv *corev1.PersistentVolume) bool {
		isItsStandby := func(v nodeapi.Volume) bool { return v.Source == pvinfo.ID(pv) } // which has its room
		return s.record(pv) == nil || slices.ContainsFunc(h.Standbys, isItsStandby)
	})
	// They may arrive in any order. Soft ones first is the worst, since a hard one must leave a share of the disk free.
	for _, wantHard := range []bool{false, true} {
		for _, pv := range pvs {
			if hard(s.record(pv)) != wantHard {
				continue
			}
			offers, need := h.capacity[s.kindIndex(pv)], s.need(pv)
			if len(offers.Disks) == 0 {
				return nil, 0, fmt.Sprintf("no disk takes %s: %s", s.describe(pv), offers.Refusal)
			}
			room := func(o nodeapi.DiskCapacity) int64 { return max(o.Room-spent[o.Filesystem], 0) }
			best := slices.MaxFunc(offers.Disks, func(a, b nodeapi.DiskCapacity) int {
				return cmp.Compare(room(a), room(b))
			})
			if need > room(best) {
				lack = fmt.Sprintf("%s needs %s, and disk %s has room for %s", s.describe(pv), volume.FormatBytes(need),
					best.Disk, volume.FormatBytes(room(best)))
				if spent[best.Filesystem] > 0 {
					lack += " after the plan's other volumes"
				}
				return nil, 0, lack + volume.KeptFreeNote(best.KeptFree)
			}
			left = min(left, room(best)-need)
			spent[best.Filesystem] += need + best.Overhead
		}
	}
	return spent, left, ""
}
