package guard

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/disk"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/node/metrics"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// reporter keeps a Guard's own report up to date, and decides when the node has joined.
type reporter struct {
	*Guard
	engine  Engine
	withPVs func() map[volume.ID]bool

	started      time.Time // zero until the node's membership is known
	clusterID    string
	newNode      bool // in this cluster
	joining      bool
	waitingSince time.Time // for the disks that other nodes await; zero if it does not wait
	reported     bool
	savedPeers   map[volume.DiskID][]volume.DiskID // the peers that each disk has been given
}

// poll gives the time until the next one.
func (r *reporter) poll(ctx context.Context, now time.Time) time.Duration {
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	drivers, pvs := r.drivers(), r.withPVs()
	if drivers == nil || pvs == nil {
		return startInterval
	}
	self, last := drivers[r.cluster.Node], r.own
	if r.started.IsZero() {
		if err := r.start(ctx, self, now); err != nil {
			klog.ErrorS(err, "Cannot read this node's Node and the cluster's identity yet")
			return joinInterval
		}
		last = cmp.Or(self.report, last)
	}
	disks := r.engine.Disks() // first, so that no disk is reported without its claims
	own, waitFor := newReport(r.engine, disks, pvs, last), ""
	own.Joining = r.joining
	drivers[r.cluster.Node] = driver{upgraded: self.upgraded, report: own}
	if r.joining {
		waitFor = r.join(ctx, own, drivers, now)
	}
	if !r.joining {
		waitFor = r.shareWait(drivers, now)
	}
	r.set(own, waitFor)
	shares := diskStatuses(r.engine.ShareDisks())
	r.publish(func(status *v1alpha1.LocalPathNodeStatus) {
		status.KeptData, status.Shares = own, shares
		describeDisks(status, disks)
	})
	if waitFor != "" {
		return joinInterval
	}
	r.savePeers(own, drivers)
	return pollInterval
}

func (r *reporter) start(ctx context.Context, self driver, now time.Time) error {
	membership, err := r.cluster.Membership(ctx)
	if err != nil {
		return err
	}
	clusterID, err := r.cluster.Client.ClusterID(ctx)
	if err != nil {
		return err
	}
	err = r.engine.SetMembership(membership) // a full state folder must not stop a disk that has room
	r.started, r.clusterID, r.savedPeers = now, clusterID, map[volume.DiskID][]volume.DiskID{}
	r.newNode = err != nil || r.engine.Joining()
	// After an uninstall the node is not new, but all reports have gone with their CRD.
	r.joining = r.newNode || !self.upgraded && (self.report == nil || self.report.Joining)
	return nil
}

func (r *reporter) set(own *report, waitFor string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.own, r.waitFor = own, waitFor
	if !r.reported {
		r.reported = true
		close(r.ready)
	}
}

func diskStatuses(disks []engine.Disk) (all []v1alpha1.DiskStatus) {
	for _, d := range disks {
		all = append(all, v1alpha1.DiskStatus{Path: d.Path, ID: d.ID, State: metrics.DiskState(d)})
	}
	return all
}

// describeDisks is for people. Other nodes go by the report.
func describeDisks(status *v1alpha1.LocalPathNodeStatus, disks []engine.Disk) {
	online, usable := 0, false
	status.Disks = diskStatuses(disks)
	for _, d := range status.Disks {
		if d.State != nodeapi.DiskOffline {
			online++
		}
		usable = usable || d.State == nodeapi.DiskOnline
	}
	ready := v1alpha1.Condition(v1alpha1.ConditionReady, true, "DiskOnline", "a disk takes new volumes")
	if !usable {
		ready = v1alpha1.Condition(v1alpha1.ConditionReady, false, "NoDisk",
			"no disk takes new volumes: see `kubectl localpath disks`")
	}
	meta.SetStatusCondition(&status.Conditions, ready)
	status.DisksOnline = fmt.Sprintf("%d/%d", online, len(disks))
}

// savePeers leaves on each disk what a later cluster has to wait for. Nodes may join that one in any order.
func (r *reporter) savePeers(own *report, drivers map[string]driver) {
	var used []volume.DiskID
	for _, p := range drivers {
		if p.report == nil {
			continue
		}
		for id, hasVolumes := range p.report.Disks {
			if hasVolumes && id.Valid() {
				used = append(used, id)
			}
		}
	}
	slices.Sort(used)
	for id := range own.Disks {
		if saved, found := r.savedPeers[id]; found && slices.Equal(saved, used) {
			continue
		}
		if err := r.engine.SetPeers(id, disk.Peers{Cluster: r.clusterID, Disks: used}); err != nil {
			klog.V(1).InfoS("Cannot note the cluster's disks yet", "disk", id, "err", err)
			continue
		}
		r.savedPeers[id] = used
	}
}
