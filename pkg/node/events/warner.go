// Package events is all that a node plugin asks of Kubernetes, or tells it. No CSI call waits for its events.
package events

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"path/filepath"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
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
	sendPatience  = 10 * time.Second
	episodesFile  = "warnings.json"
)

var errNoClaim = errors.New("the volume is bound to no claim")

// Warner raises one Warning event for each episode of trouble on a node.
type Warner struct {
	// Orphans, if set, is Keeper.Orphans.
	Orphans func() (count int, settled bool)

	client    *kube.Client
	node      string
	inventory metrics.Inventory
	episodes  *episodes
}

// NewWarner takes up the episodes that an earlier driver left in stateDir.
func NewWarner(client *kube.Client, node, stateDir string, inventory metrics.Inventory) *Warner {
	return &Warner{
		client: client, node: node, inventory: inventory, episodes: loadEpisodes(filepath.Join(stateDir, episodesFile),
			time.Now()),
	}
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
		episode := w.episodes.open[warning.trouble]
		if episode.Reported || now.Before(episode.nextTry) || ctx.Err() != nil {
			continue
		}
		episode.nextTry = now.Add(retryInterval)
		if err := w.send(ctx, warning, episode.Began, now); err == nil {
			episode.Reported, w.episodes.unsaved = true, true
		} else if !errors.Is(err, errNoClaim) {
			klog.ErrorS(err, "Cannot raise an event yet", "reason", warning.Reason, "message", warning.message)
		}
	}
}

// send names the event for its episode, so that sending it again after a lost answer makes no second one.
func (w *Warner) send(ctx context.Context, warning warning, began, now time.Time) error {
	ctx, cancel := context.WithTimeout(ctx, sendPatience)
	defer cancel()
	about, err := w.subject(ctx, warning)
	if err != nil {
		return err
	}
	sum := sha256.Sum256(fmt.Append(nil, w.node, warning.trouble, began.UnixNano()))
	event := warningEvent(sum, about, warning.Reason, warning.message, now)
	event.Source.Host = w.node
	return raise(ctx, w.client, event)
}

func warningEvent(
	identity [sha256.Size]byte, about corev1.ObjectReference, reason, message string, now time.Time,
) *corev1.Event {
	return &corev1.Event{
		ObjectMeta:     metav1.ObjectMeta{Name: fmt.Sprintf("%s.%x", volume.DriverName, identity[:12])},
		InvolvedObject: about,
		Type:           corev1.EventTypeWarning, Reason: reason, Message: message,
		Source: corev1.EventSource{Component: volume.DriverName},
		Count:  1, FirstTimestamp: metav1.NewTime(now), LastTimestamp: metav1.NewTime(now),
	}
}

// Warn raises a Warning event, unless the API server still has the one of this identity.
func Warn(
	ctx context.Context, client *kube.Client, identity [sha256.Size]byte, about corev1.ObjectReference,
	reason, message string,
) error {
	return raise(ctx, client, warningEvent(identity, about, reason, message, time.Now()))
}

// raise succeeds if the event has been raised before.
func raise(ctx context.Context, client *kube.Client, event *corev1.Event) error {
	err := client.Events(cmp.Or(event.InvolvedObject.Namespace, metav1.NamespaceDefault)).Create(ctx, event)
	if apierrors.IsAlreadyExists(err) {
		return nil
	}
	return err
}

// subject is what an event is about. kubectl describe finds events by UID.
func (w *Warner) subject(ctx context.Context, warning warning) (about corev1.ObjectReference, err error) {
	if warning.pv == "" {
		// For a Node it also looks for the name in the UID's place, which is what the kubelet writes.
		return corev1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: w.node, UID: types.UID(w.node)}, nil
	}
	// The claim that the volume was made for may be gone, and its name taken by another. The PV knows.
	pv, err := w.client.Volumes().Get(ctx, warning.pv)
	if err != nil && !apierrors.IsNotFound(err) {
		return about, err
	}
	if pv.Status.Phase != corev1.VolumeBound || pv.Spec.ClaimRef == nil || pvinfo.ID(pv) != warning.Volume {
		return about, errNoClaim
	}
	claim := pv.Spec.ClaimRef
	return corev1.ObjectReference{
		APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: claim.Namespace, Name: claim.Name, UID: claim.UID,
	}, nil
}
