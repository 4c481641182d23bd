package history

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/component-helpers/storage/ephemeral"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/backup"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/nodeexec"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Request asks for other data in a bound claim.
type Request struct {
	Claim volume.Claim
	Only  bool // leave the claims that were captured with it as they are
	Force bool // also delete pods that nothing makes again
}

// The values of Plan.Source.
const (
	FromBackup         = string(volume.Backups)
	FromSnapshot       = string(volume.Snapshots)
	FromVolumeSnapshot = "volumeSnapshot"
	FromTrash          = "trash"
)

// Plan gives claims of one node the data of one instant, in place.
type Plan struct {
	Source       string    `json:"source"`
	Time         time.Time `json:"time"`
	OtherCluster bool      `json:"otherCluster,omitempty"`
	Node         string    `json:"node"`
	Items        []Item    `json:"items"` // the claim that was named is first
	Pods         []Pod     `json:"pods"`  // that are to be deleted or, once done, were
	Warnings     []string  `json:"warnings,omitempty"`
	Done         bool      `json:"done"`

	// Open says that Apply has failed with no word from the node, which may have gone on.
	Open bool `json:"-"`

	client   Client
	request  Request
	stopping bool // the Pods are being deleted
}

// Item is one claim of a Plan.
type Item struct {
	Claim   volume.Claim `json:"claim"`
	From    string       `json:"from"`              // the ID of a point or in the trash, or a VolumeSnapshot's name
	Trashed volume.ID    `json:"trashed,omitempty"` // what it had

	replacement nodeapi.Replacement
}

// Pod uses a claim of a Plan.
type Pod struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	Recreated bool   `json:"recreated"` // a controller makes it again

	object *corev1.Pod
}

func (p Pod) String() string { return p.Namespace + "/" + p.Name }

// Shared reports whether the claim lies on a share. Then Node only does the work, and the Pods may be on any.
func (p *Plan) Shared() bool { return p.Items[0].replacement.Volume.Shared() }

// findPods sets the Pods to those that may have the claims mounted now.
func (p *Plan) findPods(ctx context.Context) error {
	all, err := p.client.Kube.CoreV1().Pods(p.request.Claim.Namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	p.Pods = []Pod{}
	for i := range all.Items {
		pod := &all.Items[i]
		names := claims.Of(pod)
		if at := pod.Spec.NodeName; at == "" || at != p.Node && !p.Shared() || schedule.Finished(pod) ||
			!slices.ContainsFunc(p.Items, func(item Item) bool { return slices.Contains(names, item.Claim.Name) }) {
			continue
		}
		found := Pod{pod.Namespace, pod.Name, metav1.GetControllerOf(pod) != nil, pod}
		if !found.Recreated && !p.request.Force && pod.DeletionTimestamp == nil {
			return fmt.Errorf("pod %s has to stop, and has no controller to make it again: delete it first, "+
				"or pass --force", found)
		}
		p.Pods = append(p.Pods, found)
	}
	return nil
}

// checkOwners refuses a generic ephemeral volume, whose claim would be deleted with its pod.
func (p *Plan) checkOwners() error {
	for _, pod := range p.Pods {
		for i, v := range pod.object.Spec.Volumes {
			name := ephemeral.VolumeClaimName(pod.object, &pod.object.Spec.Volumes[i])
			if v.Ephemeral != nil &&
				slices.ContainsFunc(p.Items, func(item Item) bool { return item.Claim.Name == name }) {
				return fmt.Errorf("claim %s/%s is deleted with pod %s, which would have to stop: restore a backup of "+
					"it with --to, or pass --only for another claim", pod.Namespace, name, pod)
			}
		}
	}
	return nil
}

// finish completes a plan that has its Items.
func (p *Plan) finish(ctx context.Context) (*Plan, error) {
	p.Time = p.Time.UTC()
	if err := p.findPods(ctx); err != nil {
		return nil, err
	}
	return p, p.checkOwners()
}

// Apply deletes the pods only when the node has the data ready, and keeps their successors from mounting.
// If nothing has the claims mounted, the node may finish between two reports, and none says that it waits.
func (p *Plan) Apply(ctx context.Context, report func(nodeapi.Progress) error) error {
	var replace nodeapi.Replace
	for _, item := range p.Items {
		replace.Volumes = append(replace.Volumes, item.replacement)
	}
	var gaveUp error
	result, err := backup.RunTask(ctx, p.client.Streamer, p.Node, nodeapi.Task{Replace: &replace},
		func(progress nodeapi.Progress) error {
			if err := report(progress); err != nil || progress.Stage != nodeapi.Waiting || p.stopping {
				return err
			}
			gaveUp = p.stopPods(ctx)
			return gaveUp
		})
	if err != nil {
		_, refused := errors.AsType[*nodeexec.RefusalError](err)
		p.Open = !refused && (gaveUp == nil || p.stopping)
		return err
	}
	if !p.stopping {
		p.Pods = []Pod{}
	}
	for i := range min(len(p.Items), len(result.Trashed)) {
		p.Items[i].Trashed = result.Trashed[i].ID
	}
	p.Warnings, p.Done = append(p.Warnings, result.Warnings...), true
	return nil
}

func (p *Plan) stopPods(ctx context.Context) error {
	if err := p.findPods(ctx); err != nil {
		return err
	}
	p.stopping = true
	for _, pod := range p.Pods {
		same := metav1.DeleteOptions{Preconditions: metav1.NewUIDPreconditions(string(pod.object.UID))}
		err := p.client.Kube.CoreV1().Pods(pod.Namespace).Delete(ctx, pod.Name, same)
		if err != nil && !kube.IsStale(err) {
			return fmt.Errorf("delete pod %s: %w", pod, err)
		}
	}
	return nil
}
