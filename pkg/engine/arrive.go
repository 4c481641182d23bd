package engine

import (
	"cmp"
	"context"
	"errors"
	"io"

	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/pkg/tree/stream"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Arrival asks for room for a volume that is moving here.
type Arrival struct {
	Move      string
	Like      *volume.Volume // as its node has it
	UsedBytes int64
	Claim     volume.Claim // that it is bound to now
}

// Expect makes the Incoming volume of a move, as its class would make a new one. Called again, it gives that volume in
// whatever state it has, unless that is still Incoming and its source has outgrown it.
func (e *Engine) Expect(ctx context.Context, a Arrival) (Volume, error) {
	request, err := a.request()
	if err != nil {
		return Volume{}, err
	}
	release, err := e.busy.try("volume", volume.Key(request.Name))
	if err != nil {
		return Volume{}, err
	}
	defer release()
	disks := e.survey()
	defer disks.release()
	if s, v := disks.broughtBy(a); v != nil {
		if v.State != volume.Incoming || v.Size >= a.Like.Size {
			return s.describe(v), s.disk.SetState(v)
		}
		// The source has grown since, and its copy must have the size that the claim now has.
		if err := s.retire(v); err != nil {
			return Volume{}, err
		}
		_ = s.disk.RemoveDraft(ctx, string(v.ID)) // so that the new one finds the room; the purge takes what is left
	}
	if _, err := disks.madeBefore(request.Name, func(v *volume.Volume) error {
		return volume.ErrExists.Errorf("node %s has another volume named %s: see `kubectl localpath volumes --orphans`",
			e.options.Node, v.Name)
	}); err != nil {
		return Volume{}, err
	}
	p, err := e.plan(ctx, request)
	if err != nil {
		return Volume{}, err
	}
	p.filled, p.holds = true, a.UsedBytes
	s, v, err := e.begin(ctx, disks, p)
	if err != nil {
		return Volume{}, err
	}
	// Unlike other drafts, this one must outlast a power cut.
	incoming, draft := withState(v, volume.Incoming), s.draft(v)
	if err = draft.Parent.Sync(); err == nil {
		err = s.disk.SetState(incoming)
	}
	if err != nil {
		return Volume{}, s.abort(ctx, v, err)
	}
	s.set(incoming)
	return s.describe(incoming), nil
}

func (a Arrival) request() (Request, error) {
	v := a.Like
	if a.Move == "" || !v.ID.Valid() || v.Snapshot || v.ID.Key() != volume.Key(v.Name) {
		return Request{}, volume.ErrInvalid.Errorf("%q is no volume of a move", v.ID)
	}
	class, err := volume.ParseClass(v.Parameters)
	if err == nil {
		class, err = class.WithAccess(v.Block, v.FSType)
	}
	class.Claim, class.KeepSeconds, class.Reuse = cmp.Or(a.Claim, v.Claim), v.KeepSeconds, false
	r := Request{
		Name: v.Name, Size: SizeRange{Required: v.Size}, Class: class, MixedAccess: v.MixedAccess,
		Source: Source{ID: v.ID}, move: a.Move,
	}
	r.requested, r.ignoreFSGroup, r.Class.PreferQuota = v.Requested, v.IgnoreFSGroup, v.HasDefaultQuota()
	return r, errors.Join(err, volume.CheckName(r.Name), class.Claim.Check(), r.Size.check())
}

func (disks survey) broughtBy(a Arrival) (*store, *volume.Volume) {
	for _, d := range disks {
		v, _ := d.named(a.Like.ID.Key()) // madeBefore tells of damage
		if v != nil && v.Move == a.Move && v.Source == a.Like.ID && (v.State.Moving() || v.State == volume.Ready) {
			return d.store, v
		}
	}
	return nil, nil
}

// Receive fills an Incoming volume from a SendMove, and makes it Arrived. It closes the connection.
// What came before an error is kept for the next call, unless the volume could not be put at its path: it is then gone.
func (e *Engine) Receive(ctx context.Context, id volume.ID, conn io.ReadWriteCloser) error {
	defer conn.Close()
	return e.change(id, func(s *store) error {
		v, err := s.get(id)
		switch {
		case err != nil:
			return err
		case v.State == volume.Arrived || v.State == volume.Ready && v.Move != "":
			return s.disk.SetState(v)
		case v.State != volume.Incoming:
			return volume.ErrRefused.Errorf("%s %s is %s, so it takes no data", noun(v), id, v.State)
		}
		err = s.fill(ctx, v, func(ctx context.Context, to tree.Place, g *grant) error {
			return stream.Receive(ctx, conn, to, mirror.Options{Reserve: g.reserve})
		})
		if err == nil {
			_, err = s.finish(ctx, v)
		}
		return err
	})
}

// Activate puts an Arrived volume in service. The caller is sure that its source stays fenced.
func (e *Engine) Activate(id volume.ID) error { return e.turn(id, volume.Arrived, volume.Ready) }

// Discard erases an Incoming or Arrived volume.
func (e *Engine) Discard(id volume.ID) error {
	return e.dropMoving(id, volume.Incoming, volume.Arrived)
}

// Moving describes the Incoming, Arrived and Fenced volumes of every disk that is online, in order of id.
func (e *Engine) Moving() []Volume {
	return e.list(func(v *volume.Volume) bool { return v.State.Moving() })
}
