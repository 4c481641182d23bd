package standby

import (
	"context"
	"maps"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// A kubelet renews its Lease so often.
const leaseInterval = 10 * time.Second

// signs are the signs of life of a primary's node, for as long as a standby does not hear it. It is under Service.mu.
type signs struct {
	heartbeat   string
	since, read time.Time   // when that value was first and last read
	guarded     []volume.ID // none while it cannot be read
}

// listenForSigns reads the Lease of each primary's node that has missed a ping.
func (s *Service) listenForSigns(ctx context.Context) time.Duration {
	unheard := map[string]bool{}
	s.mu.Lock()
	for pv, k := range s.copies {
		if a := s.assigned[pv]; a != nil && k.silentFor() > v1alpha1.PingInterval*3/2 {
			unheard[a.primary] = true
		}
	}
	maps.DeleteFunc(s.signs, func(node string, _ *signs) bool { return !unheard[node] })
	s.mu.Unlock()
	for node := range unheard {
		if _, err := s.readSigns(ctx, node); err != nil {
			klog.V(1).InfoS("Cannot tell whether a primary's node lives", "node", node, "err", err)
		}
	}
	return v1alpha1.PingInterval
}

// readSigns gives the guarded volumes of this very reading, since a slower one may overwrite them.
func (s *Service) readSigns(ctx context.Context, primary string) ([]volume.ID, error) {
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	var heartbeat string
	var status v1alpha1.LocalPathNodeStatus
	name, err := s.Peers.NodeName(ctx, primary)
	if err == nil {
		status, err = s.Cluster.Status(ctx, name)
	}
	if err == nil {
		heartbeat, err = s.Cluster.Heartbeat(ctx, name)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.signs[primary] == nil {
		s.signs[primary] = &signs{}
	}
	if s.signs[primary].take(heartbeat, status.Guarded, err) {
		for pv, k := range s.copies {
			if a := s.assigned[pv]; a != nil && a.primary == primary && !lacksDisk(status, k.source.Disk()) {
				k.ran = time.Now()
			}
		}
	}
	return status.Guarded, err
}

// take reports whether the node may be running. A failure says so, unless the Lease had long stood still.
func (n *signs) take(heartbeat string, guarded []volume.ID, err error) (running bool) {
	now := time.Now()
	if err != nil {
		if n.guarded = nil; n.heartbeat == "" { // a Lease may come and go unseen
			n.since, n.read = now, now
		}
		return n.read.Sub(n.since) < 2*leaseInterval
	}
	if n.since.IsZero() || heartbeat != n.heartbeat {
		// A Lease that has gone unseen may have been renewed before that.
		running = !n.since.IsZero() && (heartbeat != "" || now.Sub(n.read) > leaseInterval)
		n.heartbeat, n.since = heartbeat, now
	}
	n.read, n.guarded = now, guarded
	return running
}

// lacksDisk is true of a node that can add nothing to a volume, however long it runs.
func lacksDisk(status v1alpha1.LocalPathNodeStatus, disk volume.DiskID) bool {
	return len(status.Disks) > 0 && !slices.ContainsFunc(status.Disks, func(d v1alpha1.DiskStatus) bool {
		return d.ID == disk && d.State != nodeapi.DiskOffline
	})
}
