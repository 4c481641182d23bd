package guard

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// joinTimeout is how long a new cluster waits for nodes and disks that may never come.
const joinTimeout = 10 * time.Minute

var joinLimit = fmt.Sprintf(", for up to %.0f minutes", joinTimeout.Minutes())

// join says whom a joining node has yet to hear from. If that is no one it gives "", and the node has joined.
// Once any node has joined, the cluster may be serving claims, and waits only for the disks of a former cluster.
func (r *reporter) join(ctx context.Context, own *report, drivers map[string]driver, now time.Time) string {
	serving := slices.ContainsFunc(slices.Collect(maps.Values(drivers)), func(p driver) bool {
		return p.report != nil && !p.report.Joining
	})
	own.Awaited = r.engine.FormerPeers(r.clusterID)
	if r.newNode && !serving {
		addOffline(own, r.engine.Disks())
	}
	waitFor, overdue := "", now.Sub(r.started) >= joinTimeout
	if !serving {
		waitFor = unacceptedDisk(drivers)
	}
	if waitFor == "" && !serving && !overdue {
		waitFor = r.unreportedNode(ctx, drivers)
	}
	if waitFor == "" && !overdue {
		waitFor = absentDisk(drivers)
	}
	if waitFor == "" {
		_ = r.engine.Joined() // at worst the next start waits again
		r.joining, own.Joining, own.Awaited, own.Unaccepted = false, false, nil, ""
	}
	return waitFor
}

// shareWait makes a node that has joined wait too for the disks that others await. A new node knows of none itself.
func (r *reporter) shareWait(drivers map[string]driver, now time.Time) string {
	waitFor := absentDisk(drivers)
	switch {
	case waitFor == "":
		r.waitingSince = time.Time{}
	case r.waitingSince.IsZero():
		r.waitingSince = now
	case now.Sub(r.waitingSince) >= joinTimeout: // the node that waited has died
		return ""
	}
	return waitFor
}

func unacceptedDisk(drivers map[string]driver) string {
	for _, node := range slices.Sorted(maps.Keys(drivers)) {
		if heard := drivers[node].report; heard != nil && heard.Unaccepted != "" {
			return fmt.Sprintf("disk %s of node %s to be accepted: see `kubectl localpath disks`",
				heard.Unaccepted, node)
		}
	}
	return ""
}

func absentDisk(drivers map[string]driver) string {
	online, awaited := map[volume.DiskID]bool{}, []volume.DiskID{}
	for _, p := range drivers {
		if p.report != nil {
			maps.Copy(online, p.report.Disks)
			awaited = append(awaited, p.report.Awaited...)
		}
	}
	slices.Sort(awaited)
	for _, id := range awaited {
		if _, found := online[id]; !found {
			return "some node to bring disk " + string(id) + ", which was in that cluster" + joinLimit
		}
	}
	return ""
}

func (r *reporter) unreportedNode(ctx context.Context, drivers map[string]driver) string {
	for _, node := range slices.Sorted(maps.Keys(drivers)) {
		p := drivers[node]
		if p.report == nil && r.mayReport(ctx, node, p.upgraded || drivers[r.cluster.Node].upgraded) {
			return "the driver of node " + node + " to start" + joinLimit
		}
	}
	return ""
}

// mayReport is false for a node that is down, and for one whose driver has served this cluster before an upgrade.
func (r *reporter) mayReport(ctx context.Context, name string, upgrading bool) bool {
	node, err := r.cluster.Client.Nodes().Get(ctx, name)
	if err != nil {
		return !apierrors.IsNotFound(err)
	}
	down := slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
		return c.Type == corev1.NodeReady && c.Status == corev1.ConditionUnknown
	})
	return !down && (!upgrading || node.Labels[volume.TopologyKey] == "")
}
