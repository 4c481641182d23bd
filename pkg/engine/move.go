package engine

import (
	"cmp"
	"context"
	"errors"
	"io"
	"slices"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/disk"
	"github.com/localpath-csi/localpath-csi/pkg/engine/capture"
	"github.com/localpath-csi/localpath-csi/pkg/engine/catalog"
	"github.com/localpath-csi/localpath-csi/pkg/engine/pool"
	"github.com/localpath-csi/localpath-csi/pkg/engine/space"
	"github.com/localpath-csi/localpath-csi/pkg/engine/task"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/pkg/tree/stream"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// The stages of a move's source, in their order.
const (
	MoveCopying   = capture.Copying
	MoveVerifying = capture.Verifying
	MoveCaughtUp  = capture.CaughtUp
	MoveLastPass  = capture.LastPass
)

// IncomingRequest asks for room for a volume that is moving here.
type IncomingRequest struct {
	Move      string
	Source    *volume.Volume // as its node has it
	UsedBytes int64
	Claim     volume.Claim // that it is bound to now

	substitute bool // it will not get the source's data
}

// CreateIncoming makes the Incoming volume of a move, as its class would make a new one. Called again, it gives that
// volume in whatever state it has, unless that is still Incoming and its source has outgrown it.
func (e *Engine) CreateIncoming(ctx context.Context, a IncomingRequest) (Volume, error) {
	request, err := a.request()
	if err != nil {
		return Volume{}, err
	}
	unlock, err := e.locks.Try(task.Volume, volume.Key(request.Name))
	if err != nil {
		return Volume{}, err
	}
	defer unlock()
	disks := e.pool.Candidates()
	defer disks.Release()
	if s, v := a.findCopy(disks); v != nil {
		if v.State != volume.Incoming || v.Size >= a.Source.Size {
			return describe(s, v), s.Disk.SetState(v)
		}
		// The source has grown since, and its copy must have the size that the claim now has.
		if err := e.remove(s, v); err != nil {
			return Volume{}, err
		}
		_ = s.Disk.RemoveDraft(ctx, string(v.ID)) // so that the new one finds the room; the purge takes what is left
	}
	if err := e.freeNameOfStandby(disks, a); err != nil {
		return Volume{}, err
	}
	if _, err := e.findExisting(disks, request.Name, func(v *volume.Volume) error {
		return volume.ErrExists.Errorf("node %s has another volume named %s: see `kubectl localpath volumes --orphans`",
			e.options.Node, v.Name)
	}); err != nil {
		return Volume{}, err
	}
	p, err := e.plan(ctx, request)
	if err != nil {
		return Volume{}, err
	}
	p.filled, p.contentBytes = true, a.UsedBytes
	s, v, err := e.begin(ctx, disks, p)
	if err != nil {
		return Volume{}, err
	}
	// Unlike other drafts, this one must outlast a power cut.
	incoming := catalog.WithState(v, volume.Incoming)
	if err = s.Draft(v).Parent.Sync(); err == nil {
		err = s.SaveState(incoming)
	}
	if err != nil {
		return Volume{}, e.abort(ctx, s, v, err)
	}
	return describe(s, incoming), nil
}

func (a IncomingRequest) request() (Request, error) {
	v := a.Source
	if a.Move == "" || !v.ID.Valid() || v.Snapshot || v.ID.Key() != volume.Key(v.Name) {
		return Request{}, volume.ErrInvalid.Errorf("%q is no volume of a move", v.ID)
	}
	class, err := volume.ParseClass(v.Parameters)
	if err == nil {
		class, err = class.WithAccess(v.Block, v.FSType)
	}
	class.Claim, class.KeepSeconds = cmp.Or(a.Claim, v.Claim), v.KeepSeconds
	class.Reuse, class.PreferQuota = false, v.HasDefaultQuota()
	r := Request{
		Name: v.Name, Size: SizeRange{Required: v.Size}, Class: class, MixedAccess: v.MixedAccess,
		Source: Source{ID: v.ID}, move: a.Move, requested: v.Requested, ignoreFSGroup: v.IgnoreFSGroup,
		history: volume.History{Line: v.History.Line, Backups: v.History.Backups},
	}
	return r, errors.Join(err, volume.CheckName(r.Name), class.Claim.Check(), r.Size.Check())
}

// findCopy finds the volume that an earlier CreateIncoming has made for this move.
func (a IncomingRequest) findCopy(disks pool.Candidates) (*pool.Store, *volume.Volume) {
	for _, d := range disks {
		v, _ := d.Lookup(a.Source.ID.Key()) // findExisting reports damage
		if v != nil && v.Move == a.Move && v.Source == a.Source.ID && (v.State.Moving() || v.State == volume.Ready) {
			return d.Store, v
		}
	}
	return nil, nil
}

// SendMove streams a volume to a Receive while pods use it, and checks the copy by content. It then keeps up until the
// volume is fenced and has no writer, and sends the rest. It returns nil once the destination has all of it durably,
// and closes the connection.
func (e *Engine) SendMove(ctx context.Context, id volume.ID, conn io.ReadWriteCloser, watcher MoveWatcher) error {
	defer conn.Close()
	return e.captures.SendMove(ctx, id, conn, watcher)
}

// Receive fills an Incoming volume from a SendMove, and makes it Arrived. It closes the connection.
// What came before an error is kept for the next call, unless the volume could not be put at its path: it is then gone.
func (e *Engine) Receive(ctx context.Context, id volume.ID, conn io.ReadWriteCloser) error {
	defer conn.Close()
	return e.change(id, catalog.Any, func(s *pool.Store, v *volume.Volume) error {
		switch {
		case v.State == volume.Arrived || v.State == volume.Ready && v.Move != "":
			return s.Disk.SetState(v)
		case v.State != volume.Incoming:
			return volume.ErrRefused.Errorf("%s %s is %s, so it takes no data", catalog.Noun(v), id, v.State)
		}
		err := fillDraft(ctx, s, v, func(ctx context.Context, to tree.Place, g *space.Grant) error {
			return stream.Receive(ctx, conn, to, mirror.Options{Reserve: g.Reserve})
		})
		if err == nil {
			_, err = e.finish(ctx, s, v)
		}
		return err
	})
}

// Fence durably keeps new mounts off a volume.
func (e *Engine) Fence(id volume.ID) error { return e.transition(id, volume.Ready, volume.Fenced) }

// Unfence puts a fenced volume back in service. The caller is sure that its copy will never be used.
func (e *Engine) Unfence(id volume.ID) error { return e.transition(id, volume.Fenced, volume.Ready) }

// Activate puts an Arrived volume in service. The caller is sure that its source stays fenced.
func (e *Engine) Activate(id volume.ID) error { return e.transition(id, volume.Arrived, volume.Ready) }

// transition updates the disk before memory, so that a last pass never relies on a fence that is not durable.
func (e *Engine) transition(id volume.ID, from, to volume.State) error {
	return e.change(id, catalog.Any, func(s *pool.Store, v *volume.Volume) error {
		switch {
		case v.Snapshot || v.State != from && v.State != to:
			return volume.ErrRefused.Errorf("%s %s is %s, not %s", catalog.Noun(v), id, v.State, from)
		case v.State == to:
			return s.Disk.SetState(v) // the driver that changed it may have been killed before its sync
		case from == volume.Arrived:
			if err := s.CheckData(v); err != nil {
				return err
			}
		}
		next, save := catalog.WithState(v, to), s.SaveState
		if v.Diverged {
			next.Diverged, save = false, s.Save
		}
		if err := save(next); err != nil {
			return err
		}
		if to == volume.Fenced {
			e.interruptCaptures(id)
		}
		klog.InfoS("Changed the state of a moving volume", "volume", id, "claim", v.Claim.String(),
			"from", from, "to", to)
		return nil
	})
}

// DeleteFenced erases a fenced volume that a person has given up. A move ends with TrashAsSpare.
func (e *Engine) DeleteFenced(id volume.ID) error { return e.eraseCopy(id, volume.Fenced) }

// DeleteIncoming erases an Incoming or Arrived volume.
func (e *Engine) DeleteIncoming(id volume.ID) error {
	return e.eraseCopy(id, volume.Incoming, volume.Arrived)
}

// eraseCopy removes a volume that is in one of the states, or whose creation or deletion was cut short.
func (e *Engine) eraseCopy(id volume.ID, states ...volume.State) error {
	return ignoreGone(e.change(id, catalog.Any, func(s *pool.Store, v *volume.Volume) error {
		if !slices.Contains(states, v.State) && (v.State.Placed() || v.State.Moving()) {
			return keptError(v)
		}
		return e.remove(s, v)
	}))
}

func keptError(v *volume.Volume) error {
	return volume.ErrRefused.Errorf("%s %s is %s, so it is kept", catalog.Noun(v), v.ID, v.State)
}

// TrashAsSpare puts a Fenced or Arrived volume in the trash, as a spare copy. The caller has proof that the other end
// of its move is in service. One that is Diverged stays there until someone purges it.
func (e *Engine) TrashAsSpare(id volume.ID) error {
	return e.trashCopy(id, func(v *volume.Volume) bool {
		if v.Diverged {
			v.KeepSeconds = volume.Forever
		} else {
			markSpare(v)
		}
		return v.State == volume.Fenced || v.State == volume.Arrived
	})
}

func markSpare(v *volume.Volume) {
	if v.Spare = true; v.KeepSeconds != volume.Forever {
		v.KeepSeconds = max(v.KeepSeconds, volume.SpareSeconds)
	}
}

// TrashReverted puts a copy in the trash that was in service when its move was turned back. It may hold writes that no
// other has, so it stays there until someone purges it.
func (e *Engine) TrashReverted(id volume.ID) error {
	return e.trashCopy(id, func(v *volume.Volume) bool {
		v.KeepSeconds = volume.Forever
		return v.State == volume.Ready && v.Move != ""
	})
}

// trashCopy deletes a volume that mark accepts, with the record as mark leaves it.
func (e *Engine) trashCopy(id volume.ID, mark func(*volume.Volume) bool) error {
	return ignoreGone(e.change(id, catalog.Any, func(s *pool.Store, v *volume.Volume) error {
		return e.trashMarked(s, v, mark)
	}))
}

func (e *Engine) trashMarked(s *pool.Store, v *volume.Volume, mark func(*volume.Volume) bool) error {
	if v.State == volume.Deleting {
		return e.remove(s, v)
	}
	marked := *v
	if !mark(&marked) {
		return keptError(v)
	}
	if err := s.CheckUndisputed(v); err != nil {
		return err
	}
	if err := s.Detach(v); err != nil {
		return err
	}
	marked.Move = "" // once restored, it is no move's copy
	deleting := catalog.WithState(&marked, volume.Deleting)
	if err := s.Save(deleting); disk.IsFull(err) && marked.Spare {
		return e.remove(s, v) // on a full disk it would give way at once
	} else if err != nil {
		return err
	}
	return e.remove(s, deleting)
}

// Moving describes the Incoming, Arrived and Fenced volumes of every disk that is online, in order of id.
func (e *Engine) Moving() []Volume {
	return e.list(func(v *volume.Volume) bool { return v.State.Moving() })
}

// MovedIn describes the volumes in service that a move has brought.
func (e *Engine) MovedIn() []Volume {
	return e.list(func(v *volume.Volume) bool { return v.State == volume.Ready && v.Move != "" })
}
