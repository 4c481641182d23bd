package move

import (
	"context"
	"encoding/json"
	"io"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// servesKind asks a node whether it has a volume in service. The request is the id.
const servesKind = "move/serves"

// inService is the proof on which another copy is given up: the PV's own node says that it serves the PV's volume.
func (a *Agent) inService(ctx context.Context, pv *corev1.PersistentVolume) (bool, error) {
	id := pvinfo.ID(pv)
	if pending, err := a.backedUp(ctx, id); err != nil || pending {
		return false, err
	}
	node, err := a.NodeName(ctx, pvinfo.PinnedTo(pv))
	if err != nil {
		return false, err
	}
	if node == a.Node {
		return a.serves(id), nil
	}
	var serves bool
	conn, err := a.Endpoint.Call(ctx, node, servesKind, id, &serves)
	if err != nil { // it may be away for good
		klog.V(1).InfoS("Cannot ask whether a volume is in service", "volume", id, "node", node, "err", err)
		return false, nil
	}
	_ = conn.Close()
	return serves, nil
}

// backedUp reports whether a move of the volume, or the replacement of one of its PVs, has yet to end.
func (a *Agent) backedUp(ctx context.Context, id volume.ID) (bool, error) {
	backups, err := a.Volumes.List(ctx, metav1.ListOptions{LabelSelector: pvswap.BackupLabel})
	if err != nil {
		return false, err
	}
	return slices.ContainsFunc(backups.Items, func(pv corev1.PersistentVolume) bool {
		stored := pvswap.BackupOf(&pv)
		if stored == nil {
			return false
		}
		if lock, err := pvswap.Read(stored); err == nil {
			old := pvinfo.ID(lock.Old)
			return old.Valid() && old.Key() == id.Key()
		}
		return movestore.Names(stored, id)
	}), nil
}

func (a *Agent) serves(id volume.ID) bool {
	v, err := a.Engine.Describe(engine.Source{ID: id})
	return err == nil && v.State == volume.Ready
}

func (a *Agent) answerServes(_ context.Context, _ string, text json.RawMessage,
) (any, func(context.Context, io.ReadWriteCloser) error, error) {
	var id volume.ID
	if err := json.Unmarshal(text, &id); err != nil {
		return nil, nil, volume.ErrInvalid.Errorf("malformed request: %w", err)
	}
	return a.serves(id), nil, nil
}
