package engine

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/engine/catalog"
	"github.com/localpath-csi/localpath-csi/pkg/engine/pool"
	"github.com/localpath-csi/localpath-csi/pkg/engine/space"
	"github.com/localpath-csi/localpath-csi/pkg/engine/task"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	usersTimeout = 10 * time.Minute
	usersPoll    = 200 * time.Millisecond
)

// Replacement names a volume, and with exactly one other field the data that it is to have.
type Replacement struct {
	ID       volume.ID
	Backup   *Backup
	Snapshot volume.ID // of this node, and of the volume's namespace
	Trashed  volume.ID // what an earlier Replace took from it
}

// staged is a volume with a draft of its next data.
type staged struct {
	store         *pool.Store
	volume, draft *volume.Volume
	held          atomic.Bool // it gets no new mount
	marked        bool        // a Swap names the draft, and so decides what becomes of it
}

// Replace gives volumes other data, all of them or none even across a power cut, and describes the old data, which is
// then in the trash. Once the new data is ready it keeps new mounts off them, calls waiting, and waits for their users
// to end.
func (e *Engine) Replace(ctx context.Context, replacements []Replacement, waiting func()) (old []Volume, err error) {
	if len(replacements) == 0 {
		return nil, volume.ErrInvalid.Errorf("name a volume whose data is to be replaced")
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(e.ctx, func() {
		cancel(volume.ErrOffline.Errorf("nothing was replaced, since the driver is stopping: try again"))
	})()
	var all []*staged
	for _, r := range replacements {
		s, err := e.pool.Acquire(r.ID)
		if err != nil {
			return nil, err
		}
		defer s.Release()
		next := &staged{store: s}
		if _, taken := e.replacing.LoadOrStore(r.ID, next); taken {
			return nil, volume.ErrBusy.Errorf("volume %s is being replaced already: wait for that to end", r.ID)
		}
		defer e.replacing.Delete(r.ID)
		defer e.dropUnmarked(ctx, next)
		if err := e.stage(ctx, next, r); err != nil {
			return nil, err
		}
		all = append(all, next)
	}
	if err := refreshAll(ctx, all); err != nil { // before any pod is stopped for it
		return nil, err
	}
	for _, next := range all {
		if v := next.volume; next.store.Entry(v).Readers > len(e.capturesOf(v.ID)) { // only those give way
			return nil, volume.ErrRefused.Errorf("nothing was replaced, since claim %s is being moved, copied or "+
				"exported: try again when that is done", v.Claim)
		}
	}
	for _, next := range all {
		next.held.Store(true)
		e.interruptCaptures(next.volume.ID)
	}
	waiting()
	if err := e.swapOnceUnused(ctx, all); err != nil {
		return nil, err
	}
	trash := e.Trash()
	for _, next := range all {
		if i := slices.IndexFunc(trash, func(v Volume) bool { return v.ID == next.draft.ID }); i >= 0 {
			old = append(old, trash[i])
		}
	}
	return old, nil
}

func (e *Engine) isHeld(id volume.ID) bool {
	found, _ := e.replacing.Load(id)
	next, replacing := found.(*staged)
	return replacing && next.held.Load()
}

func (e *Engine) dropUnmarked(ctx context.Context, next *staged) {
	if next.draft != nil && !next.marked {
		_ = e.abort(context.WithoutCancel(ctx), next.store, next.draft, nil)
	}
}

// stage durably makes the draft. It has a record of its own, so a restart removes it.
func (e *Engine) stage(ctx context.Context, next *staged, r Replacement) (err error) {
	s := next.store
	if next.volume, err = s.Get(r.ID, catalog.Mutable); err != nil {
		return err
	}
	v := next.volume
	if v.OwnFilesystem {
		return volume.ErrRefused.Errorf("volume %s is a filesystem of its own, which cannot be replaced in one step: "+
			"restore to a new claim", catalog.NameOf(v))
	}
	fill, done, err := e.contentOf(ctx, s, v, r)
	if err != nil {
		return err
	}
	defer done()
	name := "replaced-" + string(volume.NewDiskID())
	draft := catalog.WithState(&volume.Volume{
		ID: volume.NewID(s.Disk.ID(), name), Name: name, Path: volume.DirectoryName(name, v.Claim), Claim: v.Claim,
		Size: v.Size, Requested: v.Requested, Backend: v.Backend, Block: v.Block, FSType: v.FSType, Root: v.Root,
		Parameters: v.Parameters, MixedAccess: v.MixedAccess, IgnoreFSGroup: v.IgnoreFSGroup, Filled: true,
		Replaced: &volume.Replaced{Volume: v.ID},
	}, volume.Creating)
	if err := s.Backend(v).Prepare(s.Disk.Root(), draft); err != nil {
		return err
	}
	reserved, err := reserveBeside(s, draft, r.Backup)
	if err != nil {
		return err
	}
	next.draft = draft
	err = e.build(ctx, s, draft)
	if reserved(); err == nil {
		err = fillDraft(ctx, s, draft, fill)
	}
	return cmp.Or(err, s.Draft(draft).Parent.Sync())
}

// reserveBeside claims a draft if its disk has room for it, beside the data that it is to replace.
func reserveBeside(s *pool.Store, draft *volume.Volume, b *Backup) (done func(), err error) {
	needs := s.Node.Backends.Footprint(draft, draft.Size)
	if b != nil {
		needs = max(needs, b.Point.Bytes)
	}
	check := func(freed int64) error {
		if room := s.Space.Room(draft.Hard(), freed); needs > room {
			return volume.ErrNoSpace.Errorf("the new data of claim %s needs %s beside the old, and disk %s on node %s "+
				"has room for %s%s: free space there, or restore to a new claim",
				draft.Claim, volume.FormatBytes(needs), s.Disk.Path(), s.Node.Name, volume.FormatBytes(room),
				volume.KeptFreeNote(s.Space.KeptFree(draft.Hard())))
		}
		return nil
	}
	s.Space.MakeRoom(check)
	return s.Space.Reserve(func() error {
		if err := check(0); err != nil {
			return err
		}
		return s.Claim(draft)
	})
}

func (e *Engine) contentOf(
	ctx context.Context, s *pool.Store, v *volume.Volume, r Replacement,
) (fill filler, done func(), err error) {
	switch {
	case r.Backup != nil:
		return fillWith(r.Backup.Write), func() {}, r.Backup.Point.CheckFits(v.Size, v.Hard(), v.Block)
	case r.Trashed != "":
		return e.trashedContent(s, v, r.Trashed)
	}
	source, err := e.Describe(Source{ID: r.Snapshot, Snapshot: true})
	if err != nil {
		return nil, nil, err
	}
	if source.Claim.Namespace != v.Claim.Namespace {
		return nil, nil, volume.ErrRefused.Errorf("snapshot %s is of another namespace than claim %s",
			source.ID, v.Claim)
	}
	request := &Request{Class: volume.Class{Block: v.Block}}
	if v.Block {
		request.Size.Limit = v.Size
	}
	return e.copyOf(Source{ID: r.Snapshot, Snapshot: true}, &task.Progress{})(ctx, request)
}

// trashedContent is a copy, so that no failure can cost the data in the trash. That cannot be purged meanwhile.
func (e *Engine) trashedContent(s *pool.Store, v *volume.Volume, id volume.ID) (fill filler, done func(), err error) {
	missing := volume.ErrNotFound.Errorf("the trash has no earlier data %.140q of claim %s", id, v.Claim)
	if !id.Valid() {
		return nil, nil, missing
	}
	unlock, err := e.locks.Try(task.Volume, id.Key())
	if err != nil {
		return nil, nil, err
	}
	job := s.Cleanups.Withdraw(func(c catalog.Cleanup) bool {
		return c.Volume.ID == id && c.Volume.Replaced != nil && c.Volume.Replaced.Volume == v.ID
	})
	if job == nil {
		unlock()
		return nil, nil, missing
	}
	old := job.Value.Volume
	return func(ctx context.Context, to tree.Place, g *space.Grant) error {
		if err := s.Disk.CheckTrashed(old); err != nil {
			return err
		}
		return s.Backend(v).Open(s.Trashed(old), func(from tree.Place) error {
			options := mirror.Options{Reflink: !v.Hard(), Reserve: g.Reserve}
			_, err := mirror.NewCopy(from, to, options).Pass(ctx, mirror.Held)
			return err
		})
	}, func() { s.Cleanups.Add(job); unlock() }, nil
}

// inUseError is a refusal that ends by itself once the volume's pods have.
type inUseError struct{ error }

func (e *Engine) swapOnceUnused(ctx context.Context, all []*staged) error {
	for deadline := time.Now().Add(usersTimeout); ; {
		err := e.checkUnused(ctx, all)
		if err == nil {
			err = e.swap(ctx, all)
		}
		inUse, waits := errors.AsType[inUseError](err)
		switch {
		case !waits:
			return err
		case time.Now().After(deadline):
			return volume.ErrRefused.Errorf("nothing was replaced, since after %v %w", usersTimeout, inUse.error)
		case !task.Sleep(ctx, usersPoll):
			return context.Cause(ctx)
		}
	}
}

func refreshAll(ctx context.Context, all []*staged) error {
	for _, next := range all {
		if err := next.refresh(); err != nil {
			return err
		}
	}
	return context.Cause(ctx)
}

func (e *Engine) checkUnused(ctx context.Context, all []*staged) error {
	if err := refreshAll(ctx, all); err != nil {
		return err
	}
	for _, next := range all {
		o, err := e.captures.Pin(ctx, Source{ID: next.volume.ID})
		if errors.Is(err, volume.ErrNotFound) { // data that is missing has no users, and swap sees a deletion
			continue
		}
		if err != nil {
			return err
		}
		// An image that no longer mounts is one reason for a restore. Detach sees its users.
		holder, err := o.Holder(ctx)
		if o.Unpin(); err != nil && !next.store.Backend(o.Volume).Traits().File {
			return err
		}
		if holder != "" {
			return inUseError{volume.ErrRefused.Errorf("claim %s is still in use: %s", o.Volume.Claim, holder)}
		}
	}
	return nil
}
