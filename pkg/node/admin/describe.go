package admin

import (
	"context"
	"errors"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/noderpc"
	"github.com/localpath-csi/localpath-csi/pkg/disk"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/node/metrics"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

func (s server) disks() []nodeapi.Disk {
	described := []nodeapi.Disk{}
	for _, d := range s.engine.Disks() {
		described = append(described, describeDisk(d))
	}
	return described
}

func describeDisk(d engine.Disk) nodeapi.Disk {
	disk := nodeapi.Disk{
		Path: d.Path, ID: d.ID, State: metrics.DiskState(d),
		Size: d.Size, Free: d.Free, Reserved: d.Reserved, Room: d.Room, KeptFree: d.KeptFree,
		Trashed: d.Trashed, Snapshots: d.Snapshots,
		Volumes: d.Volumes, Purges: d.Purges, Problems: d.Damage,
	}
	if d.Offline != nil {
		disk.Problems = []string{d.Offline.Error()}
	}
	disk.LastNode = lastNode(d.Offline)
	if d.Unfit != nil {
		disk.Unfit, disk.Problems = d.Unfit.Error(), append(disk.Problems, d.Unfit.Error())
	}
	return disk
}

func lastNode(offline error) string {
	if held, ok := errors.AsType[*disk.HeldError](offline); ok && held.Idle {
		return held.Node
	}
	return ""
}

func (s server) inventory(context.Context, noderpc.None) (nodeapi.Inventory, error) {
	strays, err := s.engine.StrayPaths()
	found := nodeapi.Inventory{Volumes: []nodeapi.Volume{}, Strays: strays}
	risks := map[string]string{}
	for _, d := range s.disks() {
		risks[d.Path] = d.Unfit
	}
	var standbyOf map[volume.ID]nodeapi.Standby
	if s.standbys != nil {
		standbyOf, _ = s.standbys.Describe()
		found.Standbys = s.standbyCopies()
	}
	for _, v := range s.engine.Engine.List() {
		described := describeVolume(v)
		if standby, has := standbyOf[v.ID]; has {
			described.Standby = &standby
		}
		described.Risk, described.AcceptedFrom = risks[v.Disk], s.engine.AcceptedFrom(v.ID.Disk())
		described.Unreserved = v.Unreserved
		if s.history != nil {
			described.Backups = s.history.Describe(v.ID, volume.Backups)
			described.Snapshots = s.history.Describe(v.ID, volume.Snapshots)
		}
		if problem := s.engine.CheckMountable(v.ID); problem != nil {
			described.Problem = problem.Error()
		}
		found.Volumes = append(found.Volumes, described)
	}
	for _, v := range s.engine.Engine.Snapshots() {
		found.Snapshots = append(found.Snapshots, describeVolume(v))
	}
	for _, v := range s.engine.Moving() {
		if !v.State.InService() {
			found.Arriving = append(found.Arriving, describeVolume(v))
		}
	}
	return found, err
}

func (s server) standbyCopies() (copies []nodeapi.Volume) {
	for _, v := range s.engine.Standbys() {
		if described := describeVolume(v); v.State == volume.Standby {
			described.Standby = s.standbys.DescribeCopy(v)
			copies = append(copies, described)
		}
	}
	return copies
}

func (s server) trash() []nodeapi.Trashed {
	described := []nodeapi.Trashed{}
	for _, v := range s.engine.Trash() {
		described = append(described, describeTrashed(v))
	}
	return described
}

func describeTrashed(v engine.Volume) nodeapi.Trashed {
	return nodeapi.Trashed{
		Volume: describeVolume(v), Expires: v.Expires(), Spare: v.Spare, Diverged: v.Diverged, Replaced: v.Replaced,
	}
}

func describeVolume(v engine.Volume) nodeapi.Volume {
	described := nodeapi.Volume{
		ID: v.ID, Name: v.Name, Claim: v.Claim, Disk: v.Disk, Path: v.HostPath(), Backend: v.Backend,
		Block: v.Block, FSType: v.FSType, Adopted: v.Adopted, Source: v.Source, Parameters: v.Parameters,
		Size: v.Size, Used: v.UsedBytes, UsedInodes: v.UsedInodes, Unmeasured: v.Unmeasured, Since: v.Since,
		Binding:         v.Binding,
		SnapshotBinding: v.SnapshotBinding, Requested: v.Requested,
	}
	if v.State.Moving() {
		described.Moving = v.State
	}
	return described
}
