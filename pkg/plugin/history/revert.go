package history

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/utils/ptr"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/backup"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/nodeexec"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// PlanRevert plans to take a claim back to the snapshot that a word means. The name of a VolumeSnapshot comes before
// an ID or a time, but not before Latest: volumesnapshot/NAME is always one.
func (c Client) PlanRevert(ctx context.Context, r Request, word string) (*Plan, error) {
	name, explicit := strings.CutPrefix(word, "volumesnapshot/")
	choice, notChoice := ParseChoice(word, time.Now())
	if explicit || word != Latest && len(validation.IsDNS1123Subdomain(word)) == 0 {
		snapshot, err := c.API.Snapshots(r.Claim.Namespace).Get(ctx, name)
		switch {
		case err == nil:
			return c.planVolumeSnapshot(ctx, r, snapshot)
		case apierrors.IsNotFound(err) && notChoice != nil:
			return nil, fmt.Errorf("namespace %s has no VolumeSnapshot %q, and %w", r.Claim.Namespace, name, notChoice)
		case notChoice != nil || !apierrors.IsNotFound(err) && !apierrors.IsForbidden(err):
			return nil, err
		}
	}
	if notChoice != nil {
		return nil, notChoice
	}
	return c.PlanPoint(ctx, r, volume.Snapshots, choice)
}

func (c Client) planVolumeSnapshot(ctx context.Context, r Request, snapshot *snapshotv1.VolumeSnapshot) (*Plan, error) {
	source, err := backup.Find(ctx, c.Cluster, r.Claim)
	if err != nil {
		return nil, err
	}
	if snapshot.Status == nil || !ptr.Deref(snapshot.Status.ReadyToUse, false) || kube.ContentName(snapshot) == "" {
		return nil, fmt.Errorf("VolumeSnapshot %s is not ready: see `kubectl describe volumesnapshot -n %s %[1]s`",
			snapshot.Name, snapshot.Namespace)
	}
	content, err := c.API.SnapshotContents().Get(ctx, kube.ContentName(snapshot))
	if err != nil {
		return nil, err
	}
	held, place, err := c.snapshotsBeside(ctx, source)
	if err != nil {
		return nil, err
	}
	const instead = "make a new claim with it as the dataSource"
	i := slices.IndexFunc(held, func(v nodeapi.Volume) bool { return v.ID == kube.SnapshotHandle(content) })
	if i < 0 {
		return nil, fmt.Errorf("VolumeSnapshot %s is not on %s, which has claim %s: %s", snapshot.Name,
			place, r.Claim, instead)
	}
	record := held[i] // one that `recover` has made names its claim only there
	if ptr.Deref(snapshot.Spec.Source.PersistentVolumeClaimName, "") != r.Claim.Name && record.Claim != r.Claim {
		return nil, fmt.Errorf("VolumeSnapshot %s is not of claim %s: name one that is, or %s", snapshot.Name, r.Claim,
			instead)
	}
	p := &Plan{Source: FromVolumeSnapshot, Time: record.Since, Node: source.Node, client: c, request: r}
	p.Items = []Item{{
		Claim: r.Claim, From: snapshot.Name,
		replacement: nodeapi.Replacement{Volume: source.ID, VolumeSnapshot: record.ID},
	}}
	return p.finish(ctx)
}

// snapshotsBeside lists the snapshots on a volume's node or share, and names that.
func (c Client) snapshotsBeside(ctx context.Context, s backup.Source) (_ []nodeapi.Volume, place string, _ error) {
	if s.ID.Shared() {
		var held nodeapi.Shared
		err := nodeexec.RunWithin(ctx, c.Nodes, c.Timeout, s.Node, nil, &held, "shared")
		return held.Snapshots, "the share", err
	}
	var held nodeapi.Inventory
	err := nodeexec.RunWithin(ctx, c.Nodes, c.Timeout, s.Node, nil, &held, "volumes")
	return held.Snapshots, "node " + s.Node, err
}
