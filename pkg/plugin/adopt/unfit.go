package adopt

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
)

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
