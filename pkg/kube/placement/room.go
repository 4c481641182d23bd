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
	Offers(ctx context.Context, node string, wishes []nodeapi.Wish) ([]nodeapi.Offers, error)
}

// host is what one node's driver says, and what the plan has given it so far.
type host struct {
	silent error
	nodeapi.Inventory
	records map[volume.ID]*nodeapi.Volume
	offers  []nodeapi.Offers // one for each of the survey's wishes
	spent   map[uint64]int64 // by filesystem
}

// askNodes learns what the sources hold, and what the possible destinations would give it.
func (s *survey) askNodes(ctx context.Context, nodes Nodes, groups []*group) error {
	names := slices.DeleteFunc(s.candidates(s.To), func(name string) bool { return !schedule.Ready(s.node(name)) })
	var pvs []*corev1.PersistentVolume
	for _, g := range groups {
		pvs = slices.Concat(pvs, g.pvs, s.remade(g))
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
		h.Inventory, h.silent = nodes.Volumes(ctx, name)
		for i := range h.Volumes {
			h.records[h.Volumes[i].ID] = &h.Volumes[i]
		}
	})
	for _, pv := range pvs {
		if s.record(pv) != nil && s.wishOf(pv) < 0 {
			s.wishes = append(s.wishes, s.wish(pv))
		}
	}
	s.eachHost(func(name string, h *host) {
		if h.silent != nil || len(s.wishes) == 0 || name == s.From {
			return
		}
		h.offers, h.silent = nodes.Offers(ctx, name, s.wishes)
		if h.silent == nil && len(h.offers) != len(s.wishes) {
			h.silent = errors.New("its answer is incomplete")
		}
	})
	return ctx.Err()
}

func (s *survey) eachHost(ask func(name string, h *host)) {
	var calls errgroup.Group
	calls.SetLimit(parallelCalls)
	for name, h := range s.hosts {
		calls.Go(func() error { ask(name, h); return nil })
	}
	_ = calls.Wait() // each failure is in its host
}

// host is empty for a node that was not asked.
func (s *survey) host(name string) *host { return cmp.Or(s.hosts[name], &host{}) }

func (h *host) silence() string { return cmp.Or(errors.Unwrap(h.silent), h.silent).Error() }

// record is nil unless the PV's node has answered, and has the volume.
func (s *survey) record(pv *corev1.PersistentVolume) *nodeapi.Volume {
	return s.host(s.nodeOf(pv)).records[pvinfo.ID(pv)]
}

func (s *survey) wish(pv *corev1.PersistentVolume) nodeapi.Wish {
	record := s.record(pv)
	return nodeapi.Wish{
		Class: pv.Spec.StorageClassName, Parameters: record.Parameters, Block: record.Block, FSType: record.FSType,
	}
}

func (s *survey) wishOf(pv *corev1.PersistentVolume) int {
	wish := s.wish(pv)
	return slices.IndexFunc(s.wishes, func(other nodeapi.Wish) bool { return reflect.DeepEqual(wish, other) })
}

// remade lists the ephemeral volumes of a group's pods, which are made anew, empty, where the pods go.
func (s *survey) remade(g *group) (pvs []*corev1.PersistentVolume) {
	for _, u := range g.users {
		for _, name := range u.ephemeral {
			if pv := s.pvOf(name); pv != nil && pvinfo.ID(pv) != "" {
				pvs = append(pvs, pv)
			}
		}
	}
	return pvs
}

func hard(record *nodeapi.Volume) bool { return record.Backend != volume.Dir }

// need is the room that a volume takes on its destination. A soft one that is not measured yet may be as large as it
// says.
func (s *survey) need(pv *corev1.PersistentVolume) int64 {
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
func (s *survey) reserve(h *host, pvs []*corev1.PersistentVolume) (spent map[uint64]int64, left int64, lack string) {
	spent, left = maps.Clone(h.spent), int64(1)<<62
	pvs = slices.DeleteFunc(slices.Clone(pvs), func(pv *corev1.PersistentVolume) bool { return s.record(pv) == nil })
	// They may arrive in any order. Soft ones first is the worst, since a hard one must leave a share of the disk free.
	for _, wantHard := range []bool{false, true} {
		for _, pv := range pvs {
			if hard(s.record(pv)) != wantHard {
				continue
			}
			offers, need := h.offers[s.wishOf(pv)], s.need(pv)
			if len(offers.Disks) == 0 {
				return nil, 0, fmt.Sprintf("no disk takes %s: %s", s.describe(pv), offers.Refusal)
			}
			room := func(o nodeapi.Offer) int64 { return max(o.Room-spent[o.Filesystem], 0) }
			best := slices.MaxFunc(offers.Disks, func(a, b nodeapi.Offer) int { return cmp.Compare(room(a), room(b)) })
			if need > room(best) {
				lack = fmt.Sprintf("%s needs %s, and disk %s has room for %s", s.describe(pv), volume.FormatBytes(need),
					best.Disk, volume.FormatBytes(room(best)))
				if spent[best.Filesystem] > 0 {
					lack += " after the plan's other volumes"
				}
				return nil, 0, lack
			}
			left = min(left, room(best)-need)
			spent[best.Filesystem] += need + best.Overhead
		}
	}
	return spent, left, ""
}
