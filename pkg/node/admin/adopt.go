package admin

import (
	"context"
	"errors"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/node/route"
)

// adopt goes on past a refusal, so that one bad PV does not hold up the rest.
func (s server) adopt(ctx context.Context, adoptions []nodeapi.Adoption) ([]nodeapi.Adopted, error) {
	answers := []nodeapi.Adopted{}
	for _, a := range adoptions {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		answer, err := adoptOne(s.engine, a)
		if err != nil {
			answer = nodeapi.Adopted{Refusal: err.Error(), Unfit: errors.As(err, new(*engine.UnfitError))}
		}
		answers = append(answers, answer)
	}
	return answers, nil
}

func adoptOne(e *route.Volumes, a nodeapi.Adoption) (nodeapi.Adopted, error) {
	adopt := e.Adopt
	if a.Shared {
		adopt = e.Shares.Adopt
	}
	v, err := adopt(engine.AdoptRequest{
		Name: a.Name, Claim: a.Claim, Size: a.Size, MixedAccess: a.MixedAccess, Path: a.Path, Bases: a.Bases,
		Archive: a.Archive, IgnoreFSGroup: a.IgnoreFSGroup, DryRun: a.DryRun,
	})
	if err != nil {
		return nodeapi.Adopted{}, err
	}
	return nodeapi.Adopted{Revision: nodeapi.AdoptionRevision, Volume: describeVolume(v)}, nil
}
