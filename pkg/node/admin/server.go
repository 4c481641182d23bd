package admin

import (
	"cmp"
	"context"
	"slices"

	"google.golang.org/grpc"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/noderpc"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/node/history"
	"github.com/localpath-csi/localpath-csi/pkg/node/route"
	"github.com/localpath-csi/localpath-csi/pkg/node/standby"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// An inventory, or a list of adoptions, has an entry for each of thousands of volumes.
const maxMessageBytes = 1 << 30

type server struct {
	engine    *route.Volumes
	checkIdle IdleCheck
	history   *history.Service
	standbys  *standby.Service
}

// IdleCheck refuses a copy that a move still needs.
type IdleCheck func(context.Context, volume.ID) error

// NewServer serves the admin methods from an engine. past and standbys are nil without a cluster.
func NewServer(e *route.Volumes, checkIdle IdleCheck, past *history.Service, standbys *standby.Service) *grpc.Server {
	s, h := server{e, checkIdle, past, standbys}, &noderpc.Handlers{}
	noderpc.ListDisks.Handle(h, query(s.disks))
	noderpc.ListVolumes.Handle(h, s.inventory)
	noderpc.ListShared.Handle(h, s.shared)
	noderpc.GetCapacity.Handle(h, s.capacity)
	noderpc.ListTrash.Handle(h, query(s.trash))
	noderpc.AcceptDisk.Handle(h, act(e.AcceptDisk))
	noderpc.Restore.Handle(h, s.restore)
	noderpc.Purge.Handle(h, act(e.Purge))
	noderpc.Assign.Handle(h, act(s.assign))
	noderpc.Delete.Handle(h, s.outsideMoves(s.delete))
	noderpc.RemoveStray.Handle(h, act(e.RemoveStray))
	noderpc.Adopt.Handle(h, s.adopt)
	noderpc.Disown.Handle(h, act(e.Disown))
	noderpc.KeepCopy.Handle(h, s.outsideMoves(s.keepCopy))
	noderpc.Export.Handle(h, s.export)
	noderpc.Import.Handle(h, s.importVolume)
	noderpc.ListPoints.Handle(h, s.listPoints)
	noderpc.RunTask.Handle(h, s.runTask)
	return h.NewServer(grpc.MaxRecvMsgSize(maxMessageBytes))
}

// act handles a method that only succeeds or fails.
func act[Request any](do func(Request) error) func(context.Context, Request) (noderpc.None, error) {
	return func(_ context.Context, request Request) (noderpc.None, error) { return noderpc.None{}, do(request) }
}

// query handles a method that has no request, and cannot fail.
func query[Response any](answer func() Response) func(context.Context, noderpc.None) (Response, error) {
	return func(context.Context, noderpc.None) (Response, error) { return answer(), nil }
}

// outsideMoves is act for a method that settles what a move has left. A plugin of another release may not see that
// the move goes on.
func (s server) outsideMoves(do func(volume.ID) error) func(context.Context, volume.ID) (noderpc.None, error) {
	return func(ctx context.Context, id volume.ID) (none noderpc.None, _ error) {
		if s.isStandby(id) || slices.ContainsFunc(s.engine.Moving(), func(v engine.Volume) bool { return v.ID == id }) {
			if err := s.checkIdle(ctx, id); err != nil {
				return none, err
			}
		}
		return none, do(id)
	}
}

func (s server) restore(ctx context.Context, id volume.ID) (nodeapi.Volume, error) {
	restored, err := s.engine.Restore(ctx, id)
	if err != nil {
		return nodeapi.Volume{}, err
	}
	return describeVolume(restored), nil
}

func (s server) assign(a nodeapi.Assignment) error {
	if a.ID.Valid() { // first, so that success means that a new volume is there to stay
		if err := s.engine.ClearNew(a.ID); err != nil {
			return err
		}
	}
	return s.engine.SetClaim(a.ID, a.Claim)
}

func (s server) delete(id volume.ID) error {
	if !id.Valid() { // to CSI that is a success, but a person has made a slip
		return s.engine.CheckMountable(id)
	}
	if s.isStandby(id) {
		return s.engine.DeleteStandby(id)
	}
	for _, v := range s.engine.Moving() {
		if v.ID == id && v.State == volume.Fenced {
			return s.engine.DeleteFenced(id)
		} else if v.ID == id {
			return s.engine.DeleteIncoming(id)
		}
	}
	return cmp.Or(s.engine.Delete(id), s.engine.DeleteSnapshot(id)) // each leaves the other kind alone
}

func (s server) isStandby(id volume.ID) bool {
	return slices.ContainsFunc(s.engine.Standbys(), func(v engine.Volume) bool {
		return v.ID == id && v.State == volume.Standby
	})
}

func (s server) keepCopy(id volume.ID) error {
	if s.isStandby(id) {
		if _, err := s.engine.Promote(context.Background(), engine.Promotion{ID: id}); err != nil {
			return err
		}
	}
	if v, err := s.engine.Get(id); err == nil && v.State == volume.Fenced {
		return s.engine.Unfence(id)
	}
	return s.engine.Activate(id)
}
