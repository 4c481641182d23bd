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

// Trouble ends at a safer level than it begins, so that a figure which hovers at the limit is one episode.
const (
	recoveredFreePercent = 12
	recoveredUsedPercent = 90
)

// trouble names one thing that can be wrong.
type trouble struct {
	Reason string    `json:"reason"`
	Disk   string    `json:"disk"`
	Volume volume.ID `json:"volume,omitempty"`
	Size   int64     `json:"size,omitempty"` // of the volume: one that has grown can be over its size anew
}

type warning struct {
	trouble
	pv      string // empty for a warning about the node
	message string
}

// findings are one look at the node.
type findings struct {
	warnings []warning
	// lingering is trouble that would not begin now, and is not clearly over either.
	lingering map[trouble]bool
	offline   map[string]bool
}

func examine(inventory metrics.Inventory) findings {
	found := findings{lingering: map[trouble]bool{}, offline: map[string]bool{}}
	unfit := map[string]error{}
	for _, d := range inventory.Disks() {
		found.addDisk(d)
		unfit[d.Path] = d.Unfit
	}
	for _, v := range inventory.List() {
		if why := unfit[v.Disk]; why != nil {
			found.warnings = append(found.warnings, warning{
				trouble: trouble{Reason: dataAtRisk, Disk: v.Disk, Volume: v.ID}, pv: v.Name,
				message: "this volume is at risk, since " + why.Error() + ". If the disk is in memory, " +
					"first export or move the volume",
			})
		}
		if v.Unreserved != "" {
			found.warnings = append(found.warnings, warning{
				trouble: trouble{
					Reason: roomNotReserved, Disk: v.Disk, Volume: v.ID,
				}, pv: v.Name, message: v.Unreserved,
			})
		}
		if !v.Hard() && v.Size > 0 {
			found.addSoftVolume(v)
		}
	}
	return found
}

func (f *findings) addDisk(d engine.Disk) {
	if d.Unfit != nil {
		f.warnings = append(f.warnings,
			warning{trouble: trouble{Reason: diskUnfit, Disk: d.Path}, message: d.Unfit.Error()})
	}
	full := trouble{Reason: diskNearlyFull, Disk: d.Path}
	switch {
	case d.Offline != nil:
		f.offline[d.Path] = true
		f.warnings = append(f.warnings,
			warning{trouble: trouble{Reason: diskOffline, Disk: d.Path}, message: d.Offline.Error()})
	case metrics.NearlyFull(d):
		f.warnings = append(f.warnings, warning{trouble: full, message: fmt.Sprintf(
			"disk %s has only %s free of %s, and writes to its soft volumes fail once it is full: free space there, "+
				"or enlarge it",
			d.Path, volume.FormatBytes(d.Free), volume.FormatBytes(d.Size))})
	case d.Free < d.Size/100*recoveredFreePercent:
		f.lingering[full] = true
	}
}

func (f *findings) addSoftVolume(v engine.Volume) {
	over := trouble{Reason: volumeOverSize, Disk: v.Disk, Volume: v.ID, Size: v.Size}
	switch {
	case metrics.OverSize(v):
		f.warnings = append(f.warnings, warning{trouble: over, pv: v.Name, message: fmt.Sprintf(
			"the volume holds %s, more than its size of %s. Writes succeed while disk %s has room: delete files, "+
				"or raise the claim's request",
			volume.FormatBytes(v.UsedBytes), volume.FormatBytes(v.Size), v.Disk)})
	case !metrics.Measured(v) || v.UsedBytes > v.Size/100*recoveredUsedPercent:
		f.lingering[over] = true
	}
}

// addOrphans is one warning for the node, however many they are.
func (f *findings) addOrphans(count int, settled bool) {
	orphaned := trouble{Reason: dataOrphaned}
	switch {
	case !settled || count == 0 && len(f.offline) > 0:
		f.lingering[orphaned] = true
	case count > 0:
		f.warnings = append(f.warnings, warning{trouble: orphaned, message: fmt.Sprintf(
			"no PV leads to %d of this node's volumes. Their data is kept: "+
				"see `kubectl localpath recover --dry-run` and `kubectl localpath volumes --orphans`", count)})
	}
}

// mayLast reports whether trouble that is not among the warnings may still be there. An offline disk hides all of its
// own.
func (f *findings) mayLast(t trouble) bool { return f.lingering[t] || f.offline[t.Disk] }
