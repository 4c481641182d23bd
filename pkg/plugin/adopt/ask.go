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
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/nodeexec"
)

const nodePatience = 30 * time.Second

// rehearse has each node say what it would refuse.
func (m *Migration) rehearse(ctx context.Context, volumes []*Volume) {
	var asking sync.WaitGroup
	for node, group := range byNode(volumes, func(v *Volume) bool { return v.Status == Planned && v.journal == nil }) {
		asking.Go(func() {
			var adoptions []nodeapi.Adoption
			for _, v := range group {
				adoption := v.adoption
				adoption.DryRun = true
				adoptions = append(adoptions, adoption)
			}
			answers, err := m.askToAdopt(ctx, node, adoptions...)
			for i, v := range group {
				switch {
				case err != nil:
					v.refuse(err)
				case answers[i].Refusal != "":
					v.refuse(errors.New(answers[i].Refusal))
				case answers[i].Revision < nodeapi.AdoptionRevision:
					v.refuse(fmt.Errorf("the driver on node %s is older than this plugin: upgrade it first", node))
				}
			}
		})
	}
	asking.Wait()
}

func (m *Migration) askToAdopt(
	ctx context.Context, node string, adoptions ...nodeapi.Adoption,
) (answers []nodeapi.Adopted, err error) {
	patience := nodePatience + time.Duration(len(adoptions))*time.Second
	if err = m.runOn(ctx, node, patience, adoptions, &answers, "adopt"); err == nil && len(answers) != len(adoptions) {
		err = fmt.Errorf("node %s answered for %d volumes of %d", node, len(answers), len(adoptions))
	}
	return answers, err
}

func (m *Migration) runOn(
	ctx context.Context, node string, patience time.Duration, stdin, answer any, args ...string,
) error {
	ctx, cancel := context.WithTimeoutCause(ctx, patience, fmt.Errorf("no answer within %v", patience))
	defer cancel()
	return m.Nodes.Run(ctx, node, stdin, answer, args...)
}

// findRecords plans to drop the records that an interrupted run left for PVs which are local-path's.
func (m *Migration) findRecords(ctx context.Context, volumes []*Volume) {
	groups := byNode(volumes, func(v *Volume) bool { return v.Status == Unchanged && v.Node != "" })
	for _, answer := range nodeexec.Ask[nodeapi.Inventory](ctx, m.Nodes, slices.Collect(maps.Keys(groups)),
		nodePatience, "volumes") {
		for _, v := range groups[answer.Node] {
			i := slices.IndexFunc(answer.Value.Volumes, func(found nodeapi.Volume) bool {
				return found.Adopted && found.Name == v.PV
			})
			if answer.Err != nil {
				v.refuse(fmt.Errorf("the PV is local-path's, but its node may still have a record of it: %w",
					answer.Err))
			} else if i >= 0 {
				v.disown, v.Outcome = answer.Value.Volumes[i].ID, Outcome{
					Planned, "only the node's record is left to drop",
				}
			}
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

const parallelNodes = 16

// checkFit refuses a class if a node that local-path serves for it would get no more volumes.
// It asks by rehearsing an adoption under each path. A node that does not answer is passed over.
func (m *Migration) checkFit(ctx context.Context, s *survey, class string) error {
	refusals := make([]error, len(s.nodes))
	var asking errgroup.Group
	asking.SetLimit(parallelNodes)
	for i, node := range s.nodes {
		bases, _ := s.peer.paths.ClassPaths(node.Name, class) // the class's entry has been found before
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
					s.peer.name)
			}
			return nil
		})
	}
	_ = asking.Wait() // each refusal is in its place
	return cmp.Or(refusals...)
}
