package adopt

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/nodeexec"
)

const (
	nodeTimeout   = 30 * time.Second
	parallelNodes = 16
)

// dryRun has each node say what it would refuse. All nodes are asked about a shared volume.
func (m *Migration) dryRun(ctx context.Context, s *clusterState, volumes []*Volume) {
	isNew := func(v *Volume) bool { return v.Status == Planned && v.replacement == nil }
	groups := byNode(volumes, isNew)
	shared := groups[""]
	delete(groups, "")
	for _, node := range s.shared.Nodes() {
		groups[node] = append(groups[node], shared...)
	}
	var asking sync.WaitGroup
	var noting sync.Mutex
	refusals := map[*Volume]map[string]error{}
	for _, v := range volumes {
		refusals[v] = map[string]error{}
	}
	for node, group := range groups {
		asking.Go(func() {
			for i, refusal := range m.try(ctx, node, group) {
				noting.Lock()
				refusals[group[i]][node] = refusal
				noting.Unlock()
			}
		})
	}
	asking.Wait()
	for _, v := range volumes {
		refusal := refusals[v][v.Node]
		if v.Shared && isNew(v) {
			refusal = s.sharedRefusal(v, refusals[v])
		}
		if refusal != nil {
			v.refuse(refusal)
		}
	}
}

// try gives one node's refusal of each volume, or nil.
func (m *Migration) try(ctx context.Context, node string, volumes []*Volume) (refusals []error) {
	if len(volumes) == 0 {
		return nil
	}
	var adoptions []nodeapi.Adoption
	for _, v := range volumes {
		adoption := v.adoption
		adoption.DryRun = true
		adoptions = append(adoptions, adoption)
	}
	answers, err := m.askToAdopt(ctx, node, adoptions...)
	refusals = make([]error, len(volumes))
	for i := range volumes {
		switch {
		case err != nil:
			refusals[i] = err
		case answers[i].Refusal != "":
			refusals[i] = errors.New(answers[i].Refusal)
		case answers[i].Revision < nodeapi.AdoptionRevision:
			refusals[i] = fmt.Errorf("the driver on node %s is older than this plugin: upgrade it first", node)
		}
	}
	return refusals
}

// sharedRefusal is that of a node which needs the volume or, if no node would take it, of the first.
func (s *clusterState) sharedRefusal(v *Volume, byNode map[string]error) error {
	for _, node := range v.needs {
		if refusal, asked := byNode[node]; !asked {
			return fmt.Errorf("it is in use on node %s, and %s", node, s.shared.Obstacle(node, v.share))
		} else if refusal != nil {
			return refusal
		}
	}
	nodes := s.shared.Nodes()
	if len(nodes) == 0 {
		return fmt.Errorf("no node's driver answers: see `kubectl -n %s get pods -o wide`", v1alpha1.Namespace)
	}
	i := max(slices.IndexFunc(nodes, func(node string) bool { return byNode[node] == nil }), 0)
	v.via = nodes[i]
	return byNode[v.via]
}

func (m *Migration) askToAdopt(
	ctx context.Context, node string, adoptions ...nodeapi.Adoption,
) (answers []nodeapi.Adopted, err error) {
	timeout := nodeTimeout + time.Duration(len(adoptions))*time.Second
	err = nodeexec.RunWithin(ctx, m.Nodes, timeout, node, adoptions, &answers, "adopt")
	if err == nil && len(answers) != len(adoptions) {
		err = fmt.Errorf("node %s answered for %d volumes of %d", node, len(answers), len(adoptions))
	}
	return answers, err
}

// findRecords plans to drop the records that an interrupted run left for PVs which are local-path's.
func (m *Migration) findRecords(ctx context.Context, volumes []*Volume) {
	groups := byNode(volumes, func(v *Volume) bool { return v.Status == Unchanged && v.Node != "" })
	for _, answer := range nodeexec.Ask[nodeapi.Inventory](ctx, m.Nodes, slices.Collect(maps.Keys(groups)),
		nodeTimeout, "volumes") {
		for _, v := range groups[answer.Node] {
			i := slices.IndexFunc(answer.Value.Volumes, func(found nodeapi.Volume) bool {
				return found.Adopted && found.Name == v.PV
			})
			if answer.Err != nil {
				v.refuse(fmt.Errorf("the PV is local-path's, but its node may still have a record of it: %w",
					answer.Err))
			} else if i >= 0 {
				v.disown = answer.Value.Volumes[i].ID
				v.Outcome = Outcome{Planned, "only the node's record is left to drop"}
			}
		}
	}
}

// findSharedRecords is findRecords for shared volumes.
func (s *clusterState) findSharedRecords(volumes []*Volume) {
	records := s.shared.Volumes()
	for _, v := range volumes {
		i := slices.IndexFunc(records, func(r inventory.Record) bool { return r.Adopted && r.Name == v.PV })
		if v.Shared && v.Status == Unchanged && i >= 0 {
			v.disown, v.via = records[i].ID, records[i].Via
			v.Outcome = Outcome{Planned, "only the share's record is left to drop"}
		}
	}
}

func byNode(volumes []*Volume, wanted func(*Volume) bool) map[string][]*Volume {
	groups := map[string][]*Volume{}
	for _, v := range volumes {
		if wanted(v) {
			groups[v.Node] = append(groups[v.Node], v)
		}
	}
	return groups
}

// checkFit refuses a class if a node that local-path serves for it would get no more volumes.
// It asks by a dry run of an adoption under each path. A node that does not answer is passed over.
func (m *Migration) checkFit(ctx context.Context, s *clusterState, class string) error {
	refusals := make([]error, len(s.Nodes))
	var asking errgroup.Group
	asking.SetLimit(parallelNodes)
	for i, node := range s.Nodes {
		bases, _ := s.source.paths.ClassPaths(node.Name, class) // the class's entry has been found before
		if len(bases) == 0 || !schedule.Ready(&node) {
			continue
		}
		asking.Go(func() error {
			var trials []nodeapi.Adoption
			for _, base := range bases {
				trials = append(trials, nodeapi.Adoption{
					Name: "trial", Path: base + "/trial", Bases: bases, DryRun: true,
				})
			}
			answers, err := m.askToAdopt(ctx, node.Name, trials...)
			if err == nil && !slices.ContainsFunc(answers, func(a nodeapi.Adopted) bool { return !a.Unfit }) {
				refusals[i] = fmt.Errorf("%s. To go on without that node, give it no paths in %s", answers[0].Refusal,
					s.source.name)
			}
			return nil
		})
	}
	_ = asking.Wait() // each refusal is in its place
	return cmp.Or(refusals...)
}
