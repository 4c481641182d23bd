// Package events raises a node's Warning events: about its disks and volumes, and on the claims that wait because a
// disk is unfit. No CSI call waits for them.
//
// A problem is one thing that is wrong with a disk or a volume. An episode lasts from when a problem is first seen
// until it has stayed away for quietPeriod, also across restarts. Each episode raises one event.
package events

import (
	"context"
	"errors"
	"path/filepath"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/node/metrics"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	pollInterval  = 5 * time.Second
	retryInterval = 30 * time.Second
	sendTimeout   = 10 * time.Second
	episodesFile  = "warnings.json"
)

var errNoClaim = errors.New("the volume is bound to no claim")

// Warner raises one Warning event for each episode of a problem on a node.
type Warner struct {
	// Orphans, if set, is records.Keeper.Orphans.
	Orphans func() (count int, settled bool)

	client    *kube.Client
	node      string
	inventory metrics.Inventory
	episodes  *episodes
}

// NewWarner takes up the episodes that an earlier driver left in stateDir.
func NewWarner(client *kube.Client, node, stateDir string, inventory metrics.Inventory) *Warner {
	episodes := loadEpisodes(filepath.Join(stateDir, episodesFile), time.Now())
	return &Warner{client: client, node: node, inventory: inventory, episodes: episodes}
}

// Run watches the node until ctx ends.
func (w *Warner) Run(ctx context.Context) {
	wait.UntilWithContext(ctx, func(ctx context.Context) { w.poll(ctx, time.Now()) }, pollInterval)
}

func (w *Warner) poll(ctx context.Context, now time.Time) {
	found := examine(w.inventory)
	if w.Orphans != nil {
		found.addOrphans(w.Orphans())
	}
	w.episodes.update(found, now)
	w.episodes.save()
	defer w.episodes.save()
	for _, warning := range found.warnings {
		episode := w.episodes.open[warning.problem]
		if episode.Reported || now.Before(episode.nextTry) || ctx.Err() != nil {
			continue
		}
		episode.nextTry = now.Add(retryInterval)
		if err := w.send(ctx, warning, episode.Began); err == nil {
			episode.Reported, w.episodes.unsaved = true, true
		} else if !errors.Is(err, errNoClaim) {
			klog.ErrorS(err, "Cannot raise an event yet", "reason", warning.Reason, "message", warning.message)
		}
	}
}

// send names the event for its episode, so that sending it again after a lost answer makes no second one.
func (w *Warner) send(ctx context.Context, warning warning, began time.Time) (err error) {
	ctx, cancel := context.WithTimeout(ctx, sendTimeout)
	defer cancel()
	about := kube.NodeRef(w.node)
	if warning.pv != "" {
		if about, err = BoundClaim(ctx, w.client, warning.pv, warning.Volume); err != nil {
			return err
		}
	}
	event := kube.NewWarning(about, warning.Reason, warning.message, w.node, warning.problem, began.UnixNano())
	event.Source.Host = w.node
	return w.client.Raise(ctx, event)
}

// BoundClaim is the subject of an event about a volume. It asks the PV, since the claim that the volume was made for
// may be gone and its name taken by another.
func BoundClaim(ctx context.Context, client *kube.Client, pvName string, id volume.ID) (corev1.ObjectReference, error) {
	pv, err := client.Volumes().Get(ctx, pvName)
	if kube.IgnoreNotFound(err) != nil {
		return corev1.ObjectReference{}, err
	}
	claim := pv.Spec.ClaimRef
	if pv.Status.Phase != corev1.VolumeBound || claim == nil || pvinfo.ID(pv) != id {
		return corev1.ObjectReference{}, errNoClaim
	}
	return kube.ClaimRef(claim.Namespace, claim.Name, claim.UID), nil
}
