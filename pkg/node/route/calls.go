package route

import (
	"context"

	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

func (v *Volumes) Get(id volume.ID) (engine.Volume, error)         { return v.of(id).Get(id) }
func (v *Volumes) GetSnapshot(id volume.ID) (engine.Volume, error) { return v.of(id).GetSnapshot(id) }
func (v *Volumes) Delete(id volume.ID) error                       { return v.of(id).Delete(id) }
func (v *Volumes) DeleteSnapshot(id volume.ID) error               { return v.of(id).DeleteSnapshot(id) }
func (v *Volumes) DeleteIfNew(id volume.ID) error                  { return v.of(id).DeleteIfNew(id) }
func (v *Volumes) ClearNew(id volume.ID) error                     { return v.of(id).ClearNew(id) }
func (v *Volumes) Purge(id volume.ID) error                        { return v.of(id).Purge(id) }
func (v *Volumes) Disown(id volume.ID) error                       { return v.of(id).Disown(id) }
func (v *Volumes) Publish(p engine.PublishRequest) error           { return v.of(p.ID).Publish(p) }
func (v *Volumes) Unpublish(id volume.ID, target string) error     { return v.of(id).Unpublish(id, target) }
func (v *Volumes) SetClaim(id volume.ID, claim volume.Claim) error {
	return v.of(id).SetClaim(id, claim)
}

func (v *Volumes) Stats(id volume.ID, publishedAt string) (volume.Usage, error) {
	return v.of(id).Stats(id, publishedAt)
}

func (v *Volumes) Grow(id volume.ID, publishedAt string, size engine.SizeRange) (int64, error) {
	return v.of(id).Grow(id, publishedAt, size)
}

func (v *Volumes) CreateSnapshot(
	ctx context.Context, name string, source volume.ID, class volume.SnapshotClass,
) (engine.Volume, error) {
	return v.of(source).CreateSnapshot(ctx, name, source, class)
}

func (v *Volumes) Read(ctx context.Context, id volume.ID, use engine.ReadFunc) error {
	return v.of(id).Read(ctx, id, use)
}

func (v *Volumes) Restore(ctx context.Context, id volume.ID) (engine.Volume, error) {
	return v.of(id).Restore(ctx, id)
}

func (v *Volumes) Bind(id volume.ID, claim volume.Claim, binding *volume.Binding) error {
	return v.of(id).Bind(id, claim, binding)
}

func (v *Volumes) BindSnapshot(id volume.ID, binding *volume.SnapshotBinding) error {
	return v.of(id).BindSnapshot(id, binding)
}

func (v *Volumes) NoteRun(id volume.ID, keeping volume.Keeping, run volume.Run) error {
	return v.of(id).NoteRun(id, keeping, run)
}

// Capture and Replace go by the first volume. Each implementation refuses the other's.
func (v *Volumes) Capture(ctx context.Context, ids []volume.ID, work engine.CaptureFunc) error {
	var first volume.ID
	if len(ids) > 0 {
		first = ids[0]
	}
	return v.of(first).Capture(ctx, ids, work)
}

func (v *Volumes) Replace(ctx context.Context, all []engine.Replacement, waiting func()) ([]engine.Volume, error) {
	var first volume.ID
	if len(all) > 0 {
		first = all[0].ID
	}
	return v.of(first).Replace(ctx, all, waiting)
}

// WithHistory finds no scheduled snapshots of a shared volume, which has none.
func (v *Volumes) WithHistory(id volume.ID, use func(*linux.Dir) error) error {
	if id.Shared() {
		return volume.ErrNotFound.Errorf("volume %s is shared, and so has no scheduled snapshots", id)
	}
	return v.Engine.WithHistory(id, use)
}
