package admin

import (
	"github.com/localpath-csi/localpath-csi/pkg/admin/api"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
)

func disks(e *engine.Engine) []api.Disk {
	described := []api.Disk{}
	for _, d := range e.Disks() {
		disk := api.Disk{
			Path: d.Path, ID: d.ID, State: api.DiskOnline,
			Size: d.Size, Free: d.Free, Reserved: d.Reserved, Room: d.Room, Volumes: d.Volumes, Purges: d.Purges, Problems: d.Damage,
		}
		if d.Offline != nil {
			disk.State, disk.Problems = api.DiskOffline, []string{d.Offline.Error()}
		} else if !d.Configured {
			disk.State = api.DiskDraining
		}
		described = append(described, disk)
	}
	return described
}

func inventory(e *engine.Engine) (api.Inventory, error) {
	strays, err := e.Strays()
	found := api.Inventory{Volumes: []api.Volume{}, Strays: strays}
	for _, v := range e.List() {
		found.Volumes = append(found.Volumes, describeVolume(v))
	}
	return found, err
}

func describeVolume(v engine.Volume) api.Volume {
	return api.Volume{
		ID: v.ID, Name: v.Name, Claim: v.Claim, Disk: v.Disk, Path: v.HostPath(), Backend: v.Backend,
		Size: v.Size, Used: v.UsedBytes, UsedInodes: v.UsedInodes, Since: v.Since,
	}
}
