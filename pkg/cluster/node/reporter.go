package node

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/cluster/peers"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// joinTimeout is how long a new cluster waits for nodes and disks that may never come.
const joinTimeout = 10 * time.Minute

// reporter keeps a Guard's own report up to date, and decides when a new cluster has heard enough.
type reporter struct {
	*Guard
	engine  Holdings
	withPVs func() map[volume.ID]bool

	started  time.Time // zero until the node's membership is known
	joining  bool
	reported bool
	noted    map[volume.DiskID][]volume.DiskID // the peers that each disk has been given
}

// poll gives the time until the next one.
func (r *reporter) poll(ctx context.Context, now time.Time) time.Duration {
	ctx, cancel := context.WithTimeout(ctx, sendPatience)
	defer cancel()
	plugins, pvs := r.view(), r.withPVs()
	if plugins == nil || pvs == nil {
		return startInterval
	}
	if r.started.IsZero() {
		membership, err := r.cluster.membership(ctx)
		if err != nil {
			klog.ErrorS(err, "Cannot read this node's Node yet")
			return joinInterval
		}
		err = r.engine.SetMembership(membership) // a full state folder must not stop a disk that has room
		r.started, r.joining, r.noted = now, err != nil || r.engine.Joining(), map[volume.DiskID][]volume.DiskID{}
	}
	own, waitFor := newReport(r.engine, pvs, r.own, r.joining), ""
	published := plugins[r.cluster.Node].text
	plugins[r.cluster.Node] = plugin{pod: r.pod, report: own}
	if r.joining {
		if waitFor = r.missing(ctx, plugins, now.Sub(r.started) >= joinTimeout); waitFor == "" {
			_ = r.engine.Joined() // at worst the next start waits again
			r.joining, own.Joining, own.Awaited, own.Unaccepted = false, false, nil, ""
		}
	}
	r.set(own, waitFor)
	r.publish(ctx, own, published)
	if r.joining {
		return joinInterval
	}
	r.notePeers(own, plugins)
	return pollInterval
}

func (r *reporter) set(own *report, waitFor string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.own, r.waitFor = own, waitFor; !r.reported {
		r.reported = true
		close(r.ready)
	}
}

func (r *reporter) publish(ctx context.Context, own *report, published string) {
	text, err := json.Marshal(own)
	if err == nil && string(text) != published {
		err = peers.Annotate(ctx, r.cluster.Client, r.namespace, r.pod, reportAnnotation, new(string(text)))
	}
	if err != nil {
		klog.ErrorS(err, "Cannot tell the other nodes yet which claims have data here")
	}
}

// missing says whom a joining node has yet to hear from, or gives "". A cluster in which any node has joined waits for
// no one.
func (r *reporter) missing(ctx context.Context, plugins map[string]plugin, overdue bool) string {
	var silent []string
	online, awaited, unaccepted := map[volume.DiskID]bool{}, []volume.DiskID{}, ""
	for _, node := range slices.Sorted(maps.Keys(plugins)) {
		heard := plugins[node].report
		switch {
		case heard == nil:
			silent = append(silent, node)
			continue
		case !heard.Joining:
			return ""
		case heard.Unaccepted != "":
			unaccepted = fmt.Sprintf("disk %s of node %s to be accepted: see `kubectl localpath disks`", heard.Unaccepted, node)
		}
		maps.Copy(online, heard.Disks)
		awaited = append(awaited, heard.Awaited...)
	}
	if unaccepted != "" || overdue {
		return unaccepted
	}
	limit := fmt.Sprintf(", for up to %.0f minutes", joinTimeout.Minutes())
	for _, node := range silent {
		if r.mayReport(ctx, node, plugins[node]) {
			return "the driver of node " + node + " to start" + limit
		}
	}
	for _, id := range awaited {
		if _, found := online[id]; !found {
			return "some node to bring disk " + string(id) + ", which was in that cluster" + limit
		}
	}
	return ""
}

// mayReport is false for a node that is down, and for one whose driver has served this cluster before an upgrade.
func (r *reporter) mayReport(ctx context.Context, name string, p plugin) bool {
	node, err := r.cluster.Client.Nodes().Get(ctx, name)
	if err != nil {
		return !apierrors.IsNotFound(err)
	}
	down := slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
		return c.Type == corev1.NodeReady && c.Status == corev1.ConditionUnknown
	})
	return !down && (!p.upgraded || node.Labels[volume.TopologyKey] == "")
}

// notePeers leaves on each disk what a later cluster has to wait for. Nodes may join that one in any order.
func (r *reporter) notePeers(own *report, plugins map[string]plugin) {
	var used []volume.DiskID
	for _, p := range plugins {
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
		if noted, found := r.noted[id]; found && slices.Equal(noted, used) {
			continue
		}
		if err := r.engine.SetPeerDisks(id, used); err != nil {
			klog.V(1).InfoS("Cannot note the cluster's disks yet", "disk", id, "err", err)
			continue
		}
		r.noted[id] = used
	}
}
