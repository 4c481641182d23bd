package metrics

import (
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
)

// Inventory is what a node holds. An engine.Engine is one.
type Inventory interface {
	Disks() []engine.Disk
	List() []engine.Volume
}

// DiskState is the gravest of the states that a disk is in.
func DiskState(d engine.Disk) string {
	switch {
	case d.Offline != nil:
		return nodeapi.DiskOffline
	case d.Unfit != nil:
		return nodeapi.DiskUnfit
	case !d.Configured:
		return nodeapi.DiskDraining
	}
	return nodeapi.DiskOnline
}

// NearlyFull reports whether an online disk has less than a tenth free.
func NearlyFull(d engine.Disk) bool { return d.Free < d.Size/10 }

// OverSize reports whether a soft volume holds more than its stated size.
func OverSize(v engine.Volume) bool { return !v.Hard() && v.Size > 0 && v.UsedBytes > v.Size }

// Measured reports whether a volume's use is known yet: a measurement finds at least one inode.
func Measured(v engine.Volume) bool { return v.UsedInodes > 0 || v.UsedBytes > 0 }

type gauge[T any] struct {
	desc  *prometheus.Desc
	value func(T) int64
}

func diskGauge(name, help string, value func(engine.Disk) int64) gauge[engine.Disk] {
	return gauge[engine.Disk]{prometheus.NewDesc("localpath_disk_"+name, help, []string{"disk"}, nil), value}
}

// A scraper adds a label "namespace" of its own, so the claim's has another name.
// The PV tells apart a retained volume and a new one whose claims had one name.
func volumeGauge(name, help string, value func(engine.Volume) int64) gauge[engine.Volume] {
	labels := []string{"claim_namespace", "claim", "persistentvolume"}
	return gauge[engine.Volume]{prometheus.NewDesc("localpath_volume_"+name, help, labels, nil), value}
}

var (
	diskState = prometheus.NewDesc("localpath_disk_state", "1 for the state that the disk is in, and 0 for the others.",
		[]string{"disk", "state"}, nil)

	diskGauges = []gauge[engine.Disk]{
		diskGauge("size_bytes", "Size of the disk's filesystem.", func(d engine.Disk) int64 { return d.Size }),
		diskGauge("free_bytes", "Free space on the disk's filesystem.", func(d engine.Disk) int64 { return d.Free }),
		diskGauge("reserved_bytes", "Space that the disk's hard volumes have reserved.",
			func(d engine.Disk) int64 { return d.Reserved }),
		diskGauge("reservable_bytes", "Space that hard volumes may still reserve.",
			func(d engine.Disk) int64 { return d.Room }),
		diskGauge("snapshot_bytes", "Space that the disk's snapshots hold.",
			func(d engine.Disk) int64 { return d.Snapshots }),
		diskGauge("nearly_full", "1 if less than a tenth of the disk is free.", func(d engine.Disk) int64 {
			return oneIf(NearlyFull(d))
		}),
		diskGauge("volumes", "Volumes on the disk.", func(d engine.Disk) int64 { return int64(d.Volumes) }),
		diskGauge("damaged_records", "Volume records that cannot be read.", func(d engine.Disk) int64 {
			return int64(len(d.Damage))
		}),
		diskGauge("pending_purges", "Deleted volumes that are not yet erased.", func(d engine.Disk) int64 {
			return int64(d.Purges)
		}),
	}

	volumeSize  = volumeGauge("size_bytes", "The volume's size.", func(v engine.Volume) int64 { return v.Size })
	usageGauges = []gauge[engine.Volume]{
		volumeGauge("used_bytes", "Space that the volume uses, as last measured.",
			func(v engine.Volume) int64 { return v.UsedBytes }),
		volumeGauge("used_inodes", "Inodes that the volume uses, as last measured.",
			func(v engine.Volume) int64 { return v.UsedInodes }),
		volumeGauge("over_size", "1 if a soft volume holds more than its size.", func(v engine.Volume) int64 {
			return oneIf(OverSize(v))
		}),
	}
)

type (
	diskCollector   struct{ inventory Inventory }
	volumeCollector struct{ inventory Inventory }
)

// Describe sends nothing, which a registry allows for a collector whose series come and go.
func (diskCollector) Describe(chan<- *prometheus.Desc)   {}
func (volumeCollector) Describe(chan<- *prometheus.Desc) {}

// One repeated series would fail the whole scrape. Two disks can hold one name, if one came from elsewhere.

func (c diskCollector) Collect(out chan<- prometheus.Metric) {
	seen := map[string]bool{}
	for _, d := range c.inventory.Disks() {
		if path := labelValue(d.Path); !seen[path] {
			seen[path] = true
			collectDisk(out, d, path)
		}
	}
}

func (c volumeCollector) Collect(out chan<- prometheus.Metric) {
	seen := map[[3]string]bool{}
	for _, v := range c.inventory.List() {
		labels := [3]string{labelValue(v.Claim.Namespace), labelValue(v.Claim.Name), labelValue(v.Name)}
		if !seen[labels] {
			seen[labels] = true
			collectVolume(out, v, labels[:])
		}
	}
}

func collectDisk(out chan<- prometheus.Metric, d engine.Disk, path string) {
	for _, state := range []string{nodeapi.DiskOnline, nodeapi.DiskDraining, nodeapi.DiskUnfit, nodeapi.DiskOffline} {
		out <- sample(diskState, oneIf(DiskState(d) == state), path, state)
	}
	if d.Offline == nil {
		for _, g := range diskGauges {
			out <- sample(g.desc, g.value(d), path)
		}
	}
}

func collectVolume(out chan<- prometheus.Metric, v engine.Volume, labels []string) {
	out <- sample(volumeSize.desc, volumeSize.value(v), labels...)
	if Measured(v) {
		for _, g := range usageGauges {
			out <- sample(g.desc, g.value(v), labels...)
		}
	}
}

func sample(desc *prometheus.Desc, value int64, labels ...string) prometheus.Metric {
	return prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, float64(value), labels...)
}

func labelValue(text string) string { return strings.ToValidUTF8(text, "\uFFFD") }

func oneIf(holds bool) int64 {
	if holds {
		return 1
	}
	return 0
}
