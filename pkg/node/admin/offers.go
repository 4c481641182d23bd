package admin

import (
	"context"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

func (s server) offers(_ context.Context, wishes []nodeapi.Wish) ([]nodeapi.Offers, error) {
	answers := make([]nodeapi.Offers, len(wishes))
	for i, wish := range wishes {
		var err error
		if answers[i].Disks, err = offersFor(s.engine, wish); err != nil {
			answers[i].Refusal = err.Error()
		}
	}
	return answers, nil
}

func offersFor(e *engine.Engine, wish nodeapi.Wish) (disks []nodeapi.Offer, err error) {
	class, err := volume.ParseClass(wish.Parameters)
	if err != nil {
		return nil, err
	}
	if class, err = class.WithAccess(wish.Block, wish.FSType); err != nil {
		return nil, err
	}
	found, err := e.Offers(class, wish.Class)
	for _, offer := range found {
		disks = append(disks, nodeapi.Offer(offer))
	}
	return disks, err
}
