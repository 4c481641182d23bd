package events

import (
	"fmt"

	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/node/metrics"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// The reasons of the events.
const (
	diskOffline     = "DiskOffline"
	diskUnfit       = "DiskUnfit"
	dataAtRisk      = "DataAtRisk"
	diskNearlyFull  = "DiskNearlyFull"
	volumeOverSize  = "VolumeOverSize"
	roomNotReserved = "RoomNotReserved"
	dataOrphaned    = "DataOrphaned"
)

// A problem ends at a safer level than it begins, so that a figure which hovers at the limit is one episode.
const (
	recoveredFreePercent = 12
	recoveredUsedPercent = 90
)

// problem names one thing that can be wrong. Its fields are stored, and go into the names of events.
type problem struct {
	Reason string    `json:"reason"`
	Disk   string    `json:"disk"`
	Volume volume.ID `json:"volume,omitempty"`
	Size   int64     `json:"size,omitempty"` // of the volume: one that has grown can be over its size anew
}

type warning struct {
	problem
	pv      string // empty for a warning about the node
	message string
}

// findings are one look at the node.
type findings struct {
	warnings []warning
	// undecided has the problems that would not begin now, and are not clearly over either.
	undecided map[problem]bool
	offline   map[string]bool
}

func (f *findings) warn(p problem, pv, message string) {
	f.warnings = append(f.warnings, warning{p, pv, message})
}

func examine(inventory metrics.Inventory) findings {
	found := findings{undecided: map[problem]bool{}, offline: map[string]bool{}}
	unfit := map[string]error{}
	for _, d := range inventory.Disks() {
		found.addDisk(d)
		unfit[d.Path] = d.Unfit
	}
	for _, v := range inventory.List() {
		if why := unfit[v.Disk]; why != nil {
			found.warn(problem{Reason: dataAtRisk, Disk: v.Disk, Volume: v.ID}, v.Name, "this volume is at risk, "+
				"since "+why.Error()+". If the disk is in memory, first export or move the volume")
		}
		if v.Unreserved != "" {
			found.warn(problem{Reason: roomNotReserved, Disk: v.Disk, Volume: v.ID}, v.Name, v.Unreserved)
		}
		if !v.Hard() && v.Size > 0 {
			found.addSoftVolume(v)
		}
	}
	return found
}

func (f *findings) addDisk(d engine.Disk) {
	if d.Unfit != nil {
		f.warn(problem{Reason: diskUnfit, Disk: d.Path}, "", d.Unfit.Error())
	}
	full := problem{Reason: diskNearlyFull, Disk: d.Path}
	switch {
	case d.Offline != nil:
		f.offline[d.Path] = true
		f.warn(problem{Reason: diskOffline, Disk: d.Path}, "", d.Offline.Error())
	case metrics.NearlyFull(d):
		f.warn(full, "", fmt.Sprintf(
			"disk %s has only %s free of %s, and writes to its soft volumes fail once it is full: free space there, "+
				"or enlarge it",
			d.Path, volume.FormatBytes(d.Free), volume.FormatBytes(d.Size)))
	case d.Free < d.Size/100*recoveredFreePercent:
		f.undecided[full] = true
	}
}

func (f *findings) addSoftVolume(v engine.Volume) {
	over := problem{Reason: volumeOverSize, Disk: v.Disk, Volume: v.ID, Size: v.Size}
	switch {
	case metrics.OverSize(v):
		f.warn(over, v.Name, fmt.Sprintf(
			"the volume holds %s, more than its size of %s. Writes succeed while disk %s has room: delete files, "+
				"or raise the claim's request",
			volume.FormatBytes(v.UsedBytes), volume.FormatBytes(v.Size), v.Disk))
	case !metrics.Measured(v) || v.UsedBytes > v.Size/100*recoveredUsedPercent:
		f.undecided[over] = true
	}
}

// addOrphans is one warning for the node, however many they are.
func (f *findings) addOrphans(count int, settled bool) {
	orphaned := problem{Reason: dataOrphaned}
	switch {
	case !settled || count == 0 && len(f.offline) > 0:
		f.undecided[orphaned] = true
	case count > 0:
		f.warn(orphaned, "", fmt.Sprintf(
			"no PV leads to %d of this node's volumes. Their data is kept: "+
				"see `kubectl localpath recover --dry-run` and `kubectl localpath volumes --orphans`", count))
	}
}

// mayPersist reports whether a problem that is not among the warnings may still be there. An offline disk hides its
// problems.
func (f *findings) mayPersist(t problem) bool { return f.undecided[t] || f.offline[t.Disk] }
