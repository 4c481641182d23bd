package catalog

import (
	"cmp"
	"errors"
	"time"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/disk"
	"github.com/localpath-csi/localpath-csi/pkg/engine/task"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

var never = time.Date(9999, 1, 1, 0, 0, 0, 0, time.UTC)

// Cleanup describes background work on a volume. Each follows from a record, so a restart finds it again.
type Cleanup struct {
	Volume   *volume.Volume
	Erases   bool
	Usage    Usage // of a volume in the trash
	measured bool
}

// Job is a queued Cleanup. A volume in the trash can be restored for as long as its job can be withdrawn.
type Job = task.Item[Cleanup]

// EraseLater queues a job whose Run erases its volume.
func (c *Catalog) EraseLater(job *Job) {
	v, erase := job.Value.Volume, job.Run
	job.Value.Erases = true
	job.Run = func() error {
		err := erase()
		if err == nil {
			klog.V(1).InfoS("Erased volume", "volume", v.ID)
		} else if c.Ctx.Err() == nil {
			klog.ErrorS(err, "Cannot erase a volume yet", "volume", v.ID)
		}
		return err
	}
	c.Cleanups.Add(job)
}

// RemoveDraftLater erases a draft that no record names.
func (c *Catalog) RemoveDraftLater(id volume.ID) {
	c.EraseLater(&Job{Value: Cleanup{Volume: &volume.Volume{ID: id}}, Run: func() error {
		return c.Disk.RemoveDraft(c.Ctx, string(id))
	}})
}

// EraseHistoryLater erases the history of a volume that has no record, if it has any.
func (c *Catalog) EraseHistoryLater(id volume.ID) {
	if history, err := c.Disk.History(id); err == nil {
		history.Close()
		erase := func() error { return c.Disk.EraseHistory(c.Ctx, id) }
		c.EraseLater(&Job{Value: Cleanup{Volume: &volume.Volume{ID: id}}, Run: erase})
	}
}

// PurgeLater erases a volume that is in the trash, once its time there is over.
func (c *Catalog) PurgeLater(v *volume.Volume, usage Usage) {
	job := &Job{Value: Cleanup{Volume: v, Usage: usage}, Revocable: v.KeepSeconds != 0 && v.State != volume.Purging}
	if job.Revocable {
		job.Due = cmp.Or(v.Expires(), never)
	}
	// A kept volume is marked Purging first. Else a crash, and a clock that is set back, could get half of it restored.
	// One that was read as Purging is marked again, since a killed driver may never have synced that.
	marked := v.KeepSeconds == 0
	job.Run = func() error {
		if !marked {
			// A full btrfs refuses the write, and must not keep what is past restoring already.
			err := c.Disk.SetTrashState(WithState(v, volume.Purging))
			if err != nil && (v.State != volume.Purging || !disk.IsFull(err)) {
				return err
			}
			marked = true
		}
		return c.purge(v)
	}
	c.EraseLater(job)
}

// purge also ends the mounts that a pod or the host has left inside the volume.
func (c *Catalog) purge(v *volume.Volume) error {
	if err := c.ForgetInBackend(v); err != nil {
		return err
	}
	if err := c.Disk.Purge(c.Ctx, v); !errors.Is(err, tree.ErrMounted) {
		return err
	}
	trash, name := c.Disk.Trashed(v)
	if err := tree.RemoveBeneathMounts(c.Ctx, trash, name); err != nil {
		return err
	}
	klog.InfoS("Detached the mounts inside a deleted volume, and left their files alone", "volume", v.ID)
	return c.Disk.Purge(c.Ctx, v)
}

// WithdrawPurge stops the purge of a volume that can be restored, or gives nil. The caller restores the volume,
// or queues a purge again.
func (c *Catalog) WithdrawPurge(id volume.ID) *Job {
	return c.Cleanups.Withdraw(func(cleanup Cleanup) bool { return cleanup.Volume.ID == id })
}

// MeasureTrash measures each volume that can be restored only once, since nothing writes to it.
func (c *Catalog) MeasureTrash(pace func(entries int) error) {
	var unmeasured []*volume.Volume
	for job := range c.Cleanups.All {
		if job.CanWithdraw() && !job.Value.measured {
			unmeasured = append(unmeasured, job.Value.Volume)
		}
	}
	for _, v := range unmeasured {
		if c.Backend(v) == nil || pace(0) != nil {
			continue
		}
		use, err := c.Backend(v).Measure(c.Trashed(v), pace)
		for job := range c.Cleanups.All {
			if job.Value.Volume != v {
				continue
			}
			job.Value.measured = true
			if err == nil {
				job.Value.Usage.Use, job.Value.Usage.Known = use, true
			}
		}
	}
}
