// Package route gives each call to the implementation that has its volume: package engine for the node's own disks,
// and package shared for filesystems that every node has. An id says which, and for a new volume its class does.
package route

import (
	"cmp"
	"context"
	"slices"

	"github.com/localpath-csi/localpath-csi/pkg/config"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/shared"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Volumes are all that a node serves. What only its own disks can do, such as moves, goes straight to the Engine.
type Volumes struct {
	*engine.Engine
	Shares *shared.Volumes
	// ClassesWith, if set, names the classes that have these parameters.
	ClassesWith func(parameters map[string]string) []string
	// StandsFor, if set, gives the volume.Class.StandsFor of a claim.
	StandsFor func(context.Context, volume.Claim) (volume.Claim, error)
}

// keeper is what both implementations do with a volume that they have.
type keeper interface {
	Get(volume.ID) (engine.Volume, error)
	Delete(volume.ID) error
	Publish(engine.PublishRequest) error
	Unpublish(volume.ID, string) error
	Stats(volume.ID, string) (volume.Usage, error)
	Grow(volume.ID, string, engine.SizeRange) (int64, error)

	CreateSnapshot(context.Context, string, volume.ID, volume.SnapshotClass) (engine.Volume, error)
	GetSnapshot(volume.ID) (engine.Volume, error)
	DeleteSnapshot(volume.ID) error
	Read(context.Context, volume.ID, engine.ReadFunc) error
	Capture(context.Context, []volume.ID, engine.CaptureFunc) error
	Replace(context.Context, []engine.Replacement, func()) ([]engine.Volume, error)

	Restore(context.Context, volume.ID) (engine.Volume, error)
	Purge(volume.ID) error
	Disown(volume.ID) error
	DeleteIfNew(volume.ID) error
	ClearNew(volume.ID) error

	SetClaim(volume.ID, volume.Claim) error
	Bind(volume.ID, volume.Claim, *volume.Binding) error
	BindSnapshot(volume.ID, *volume.SnapshotBinding) error
	NoteRun(volume.ID, volume.Keeping, volume.Run) error
}

func (v *Volumes) of(id volume.ID) keeper {
	if id.Shared() {
		return v.Shares
	}
	return v.Engine
}

// maker is how both make a volume.
type maker interface {
	Create(context.Context, engine.Request) (engine.Volume, error)
	Fill(context.Context, engine.Request, engine.WriteFunc) (engine.Volume, error)
	FillFromBackup(context.Context, engine.Request, *engine.Backup) (engine.Volume, error)
}

func (v *Volumes) make(
	ctx context.Context, request engine.Request, use func(maker) (engine.Volume, error),
) (engine.Volume, error) {
	switch class, err := v.Shares.ClassOf(ctx, request); {
	case err != nil:
		return engine.Volume{}, err
	case class != nil:
		return use(class)
	case request.Source.ID.Shared():
		return engine.Volume{}, shared.ErrOtherKind
	}
	return use(v.Engine)
}

func (v *Volumes) Create(ctx context.Context, request engine.Request) (engine.Volume, error) {
	if v.StandsFor != nil {
		user, err := v.StandsFor(ctx, request.Class.Claim)
		if err != nil {
			return engine.Volume{}, err
		}
		if user != (volume.Claim{}) { // the copy would write over a directory that it reused, or erase it
			request.Class.StandsFor, request.Class.Reuse = user, false
		}
	}
	return v.make(ctx, request, func(m maker) (engine.Volume, error) { return m.Create(ctx, request) })
}

func (v *Volumes) Fill(ctx context.Context, request engine.Request, write engine.WriteFunc) (engine.Volume, error) {
	return v.make(ctx, request, func(m maker) (engine.Volume, error) { return m.Fill(ctx, request, write) })
}

func (v *Volumes) FillFromBackup(ctx context.Context, request engine.Request, b *engine.Backup) (engine.Volume, error) {
	return v.make(ctx, request, func(m maker) (engine.Volume, error) { return m.FillFromBackup(ctx, request, b) })
}

// Capacity is not told a class's name. So it is a share's if some class with these parameters has one, unless the
// disks have room for another.
func (v *Volumes) Capacity(class volume.Class) engine.Capacity {
	c, entries := v.Shares.Config(), []string{class.ConfigEntry}
	if len(c.Shares()) > 0 && class.ConfigEntry == "" && c.PerClass() && v.ClassesWith != nil {
		entries = v.ClassesWith(class.Parameters)
	}
	var share string
	local := len(entries) == 0
	for _, entry := range entries {
		share, local = cmp.Or(share, c.ClassShare(entry)), local || c.ClassShare(entry) == ""
	}
	if local {
		if capacity := v.Engine.Capacity(class); capacity.Largest > 0 || share == "" {
			return capacity
		}
	}
	return v.Shares.Capacity(share)
}

// List has the shared volumes of which this node is the keeper, and so does Snapshots.
func (v *Volumes) List() []engine.Volume { return merge(v.Engine.List(), v.Shares.List()) }
func (v *Volumes) Snapshots() []engine.Volume {
	return merge(v.Engine.Snapshots(), v.Shares.Snapshots())
}

func (v *Volumes) NewVolumes() []engine.Volume {
	return append(v.Engine.NewVolumes(), v.Shares.NewVolumes()...)
}

func merge(own, shared []engine.Volume) []engine.Volume {
	if len(shared) == 0 {
		return own
	}
	all := append(own, shared...) //nolint:gocritic // own is the caller's to give away
	slices.SortFunc(all, func(a, b engine.Volume) int { return cmp.Compare(a.ID, b.ID) })
	return all
}

func (v *Volumes) Configure(c *config.Config) {
	v.Shares.Configure(c)
	v.Engine.Configure(c)
}

func (v *Volumes) AcceptDisk(path string) error {
	if v.Shares.Has(path) {
		return v.Shares.AcceptDisk(path)
	}
	return v.Engine.AcceptDisk(path)
}

// WithShares is Volumes whose Disks has the shares too, for metrics and warnings.
type WithShares struct{ *Volumes }

func (w WithShares) Disks() []engine.Disk { return append(w.Engine.Disks(), w.Shares.Disks()...) }
