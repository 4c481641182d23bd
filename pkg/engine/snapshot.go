package engine

import (
	"cmp"
	"context"
	"errors"
	"os"
	"time"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/backend/image"
	"github.com/localpath-csi/localpath-csi/pkg/host/pause"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// CreateSnapshot keeps one instant of a volume on its disk, and is otherwise as Create with a Source.
// A lack of room is ErrRefused: after ErrNoSpace the snapshotter would not let the snapshot be deleted.
func (e *Engine) CreateSnapshot(
	ctx context.Context, name string, source volume.ID, class volume.SnapshotClass,
) (Volume, error) {
	if err := volume.CheckName(name); err != nil {
		return Volume{}, err
	}
	name = volume.SnapshotName(name)
	made, err := e.jobs.await(ctx, volume.Key(name), source, func(ctx context.Context, j *job) (Volume, error) {
		return e.snapshot(ctx, name, source, class, j)
	})
	if errors.Is(err, volume.ErrNoSpace) || isFull(err) {
		return Volume{}, volume.ErrRefused.Errorf("%s", err.Error())
	}
	return made, err
}

// GetSnapshot is Get for a snapshot.
func (e *Engine) GetSnapshot(id volume.ID) (Volume, error) {
	s, err := e.storeOf(id)
	if err != nil {
		return Volume{}, err
	}
	defer s.release()
	v, err := s.readyAs(Source{ID: id, Snapshot: true})
	if err != nil {
		return Volume{}, err
	}
	return s.describe(v), nil
}

func (e *Engine) snapshot(
	ctx context.Context, name string, source volume.ID, class volume.SnapshotClass, j *job,
) (Volume, error) {
	release, err := e.busy.try("volume", volume.Key(name))
	if err != nil {
		return Volume{}, err
	}
	defer release()
	disks := e.survey()
	made, err := disks.madeBefore(name, func(v *volume.Volume) error {
		if v.Source != source {
			return volume.ErrExists.Errorf("%s is of volume %s: use another name", v.Name, v.Source)
		}
		return nil
	})
	if disks.release(); err != nil || made.Volume != nil {
		return made, err
	}
	o, err := e.pin(ctx, Source{ID: source})
	if err != nil {
		return Volume{}, err
	}
	defer o.unpin()
	if err := o.s.unfit(); err != nil {
		return Volume{}, refuseUnfit(err)
	}
	v, err := o.draftSnapshot(ctx, name, *cmp.Or(class.MaxPause, new(o.v.MaxPause())), j)
	if err != nil {
		return Volume{}, err
	}
	if made, err = o.s.finish(ctx, v); err == nil && v.Shared > 0 && v.Backend == volume.Image {
		o.s.unshareLater(made.Volume)
	}
	return made, err
}

// withTemporarySnapshot uses a snapshot that never leaves its draft, so that a restart sweeps it away.
func (o *origin) withTemporarySnapshot(ctx context.Context, j *job, use func(context.Context, tree.Place) error) error {
	ctx, cancel := o.s.whileOnline(ctx)
	defer cancel()
	v, err := o.draftSnapshot(ctx, volume.SnapshotName("temporary-"+string(volume.NewDiskID())), o.v.MaxPause(), j)
	if err != nil {
		return err
	}
	return o.s.abort(ctx,
		v, backends[v.Backend].Open(o.s.draft(v), func(from tree.Place) error { return use(ctx, from) }))
}

// draftSnapshot durably makes a snapshot's record and its draft. If it fails, nothing is left.
// An image with a filesystem is kept whole only as a reflink. Otherwise its files are copied: a pause is too short to
// compare all its blocks.
func (o *origin) draftSnapshot(ctx context.Context, name string, limit time.Duration, j *job) (*volume.Volume, error) {
	s, reflinked := o.s, o.v.Backend == volume.Image && o.s.canClone()
	v := withState(&volume.Volume{
		ID: volume.NewID(s.disk.ID(), name), Name: name, Size: o.v.Size, Claim: o.v.Claim, Backend: volume.Dir,
		Snapshot: true, Filled: true, Source: o.v.ID, Requested: o.v.Requested,
	}, volume.Creating)
	if v.Requested == 0 && o.v.Hard() && o.v.Size == backends[o.v.Backend].Limits(o.v).MinSize {
		v.Requested = 1 // its record does not say which smaller request was rounded up to that
	}
	if o.v.HasDefaultQuota() {
		v.Project = o.v.Project
	}
	if v.Path = v.FixedPath(); reflinked || o.v.Block {
		v.Backend, v.Block, v.FSType = volume.Image, o.v.Block, o.v.FSType
	}
	if err := s.claimPath(v); err != nil {
		return nil, err
	}
	g := &grant{s: s, v: v, owesShared: o.v.Hard()}
	defer g.end()
	whole := *v
	err := s.disk.Add(v)
	if err == nil {
		err = makeEmpty(s.draft(v))
	}
	switch {
	case err != nil:
	case reflinked:
		whole.Used, err = o.shareImage(ctx, g, limit, j)
	default:
		whole.Used, err = o.copyContent(ctx, g, limit, j)
	}
	if err != nil {
		return nil, s.abort(ctx, v, g.explain(err))
	}
	whole.Shared = min(max(g.shared, 0), whole.Used)
	s.update(v, func(e *entry) { e.volume, e.usage = &whole, usageOfSnapshot(&whole) })
	return &whole, nil
}

func makeEmpty(data backend.Data) error {
	if data.Volume.Backend == volume.Dir {
		return data.Parent.Mkdir(data.Name, 0o700)
	}
	return data.Parent.Change("create", data.Name, func() error {
		file, err := data.Parent.Open(data.Name, os.O_WRONLY|os.O_CREATE|os.O_EXCL)
		if err != nil {
			return err
		}
		return file.Close()
	})
}

func (o *origin) copyContent(ctx context.Context, g *grant, limit time.Duration, j *job) (bytes int64, err error) {
	data := o.s.draft(g.v)
	err = backends[g.v.Backend].Open(data, func(to tree.Place) error {
		result, err := o.copyTo(ctx, to, mirror.Options{Reflink: true, Reserve: g.reserve}, limit, j)
		if bytes = result.Bytes; err != nil {
			return err
		}
		return data.Parent.Change("syncfs", data.Name, to.Dir.SyncFilesystem)
	})
	return bytes, err
}

// shareImage is one instant even if the writers cannot be held: it is then what a power cut would have left.
func (o *origin) shareImage(ctx context.Context, g *grant, limit time.Duration, j *job) (bytes int64, err error) {
	draft := o.s.draft(g.v)
	reserveFor := func(data backend.Data) (err error) {
		if bytes, err = image.Written(data); err != nil || bytes <= g.shared {
			return err
		}
		return g.reserve(bytes-g.shared, true)
	}
	err = o.open(ctx, func(ctx context.Context, o opened) error {
		share := func() error {
			if err := o.backend.Flush(o.data); err != nil {
				return err
			}
			return image.Share(o.data, draft)
		}
		if !o.v.Block {
			if err := o.from.Dir.SyncFilesystem(); err != nil {
				return err
			}
		}
		if err := reserveFor(o.data); err != nil {
			return err
		}
		err := pause.ErrCannotHold
		if limit > 0 {
			err = o.hold(ctx, limit, j, func(context.Context, mirror.Mode) error { return share() })
		}
		if errors.Is(err, pause.ErrCannotHold) || errors.Is(err, pause.ErrTooLong) {
			err = share()
		}
		return cmp.Or(err, o.checkSize())
	})
	if err == nil {
		err = image.Settle(draft)
	}
	if err != nil {
		return 0, err
	}
	klog.InfoS("Copied volume", "volume", o.v.ID, "passes", 1, "paused", time.Duration(j.paused.Load()), "bytes", bytes)
	err = reserveFor(draft)
	return bytes, err
}

func usageOfSnapshot(v *volume.Volume) measurement {
	return measurement{Use: backend.Use{Size: tree.Size{Bytes: v.Used}, Taken: v.Used}, known: true}
}
