package follow

import (
	"cmp"
	"context"
	"errors"
	"io"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/backup"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/pkg/tree/stream"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// deliver has the new node keep a follower, and sends that first if it must.
func (w *sender) deliver(ctx context.Context, to string, f follower) (nodeapi.Kept, error) {
	kept, err := w.Peers.Keep(ctx, to, f.Follower)
	if err != nil || kept.Whole {
		return kept, err
	}
	if err := w.send(ctx, to, f); err != nil {
		return kept, err
	}
	if kept, err = w.Peers.Keep(ctx, to, f.Follower); err == nil && !kept.Whole {
		err = volume.ErrBusy.Errorf("node %s has lost its draft", to)
	}
	return kept, err
}

func (w *sender) handRepository(ctx context.Context, to string, f follower, settled bool) error {
	if !w.handed[f.name()] {
		if _, err := w.deliver(ctx, to, f); err != nil {
			return err
		}
		w.handed[f.name()] = true
		klog.InfoS("Scheduled snapshots have followed their volume", "volume", w.source, "node", to)
	}
	if !settled {
		return nil
	}
	return w.Engine.InHistory(ctx, w.source, false, backup.EraseSnapshots)
}

// isLive is true of a content of this driver that a VolumeSnapshot has, and that has been taken.
func isLive(content *snapshotv1.VolumeSnapshotContent) bool {
	return content.Spec.Driver == volume.DriverName && content.DeletionTimestamp == nil &&
		!metav1.HasAnnotation(content.ObjectMeta, kube.BeingDeletedAnnotation) && kube.StatusHandle(content) != ""
}

// contentOf gives nil for a snapshot that the cluster has no more use for.
func (w *sender) contentOf(ctx context.Context, f follower) (*snapshotv1.VolumeSnapshotContent, error) {
	content, err := get(ctx, w.Client.SnapshotContents().Get, f.Snapshot.SnapshotBinding.Content)
	if err != nil || !isLive(content) || !volume.SameSnapshot(kube.StatusHandle(content), f.Snapshot.ID) {
		return nil, kube.IgnoreNotFound(err)
	}
	return content, nil
}

func (w *sender) handSnapshot(ctx context.Context, to string, f follower, settled bool) error {
	if f.isUnbound() {
		return volume.ErrBusy.Errorf("snapshot %s has no content yet", f.Snapshot.ID)
	}
	if to == w.Node { // the volume has come back
		err := w.takeBack(ctx, f)
		w.handed[f.name()] = err == nil
		return err
	}
	content, err := w.contentOf(ctx, f)
	if err == nil && content != nil && kube.StatusHandle(content) == f.Snapshot.ID {
		var kept nodeapi.Kept
		if kept, err = w.deliver(ctx, to, f); err == nil {
			err = w.rename(ctx, f, f.Snapshot.ID, kept.Snapshot)
		}
	}
	if err != nil {
		return err
	}
	return w.giveUp(ctx, to, f, settled)
}

// rename has a content name another copy of its snapshot. The router of that copy's node then takes the content.
func (w *sender) rename(ctx context.Context, f follower, from, to volume.ID) error {
	if !volume.SameSnapshot(from, to) {
		return volume.ErrInvalid.Errorf("%.140q is no copy of snapshot %s", to, from)
	}
	content, err := w.contentOf(ctx, f)
	if err != nil || content == nil || kube.StatusHandle(content) != from {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	content.Status.SnapshotHandle = new(string(to))
	if err := w.Client.SnapshotContents().UpdateStatus(ctx, content); err != nil {
		return err
	}
	w.waiting = time.Now()
	klog.InfoS("A content names another copy of its snapshot", "content", content.Name, "from", from, "to", to)
	return nil
}

// giveUp erases a snapshot on proof: its content names a copy, and the PV's node says that it has that in use.
func (w *sender) giveUp(ctx context.Context, to string, f follower, settled bool) error {
	w.handing.Lock()
	defer w.handing.Unlock()
	content, err := w.contentOf(ctx, f)
	if err != nil || content == nil {
		w.handed[f.name()] = err == nil
		return err
	}
	if id := kube.StatusHandle(content); id == f.Snapshot.ID {
		return volume.ErrBusy.Errorf("content %s still names this node's snapshot", content.Name)
	} else if inUse, err := w.Peers.InUse(ctx, to, id); err != nil || !inUse {
		return cmp.Or(err, volume.ErrBusy.Errorf("node %s has yet to take content %s", to, content.Name))
	}
	w.handed[f.name()] = true
	if !settled {
		return nil
	}
	return w.Engine.DeleteSnapshot(f.Snapshot.ID)
}

// takeBack has a content name this node's snapshot again, now that the volume is here again.
func (w *sender) takeBack(ctx context.Context, f follower) error {
	if f.Snapshot == nil || f.isUnbound() {
		return nil
	}
	w.handing.Lock()
	defer w.handing.Unlock()
	content, err := w.contentOf(ctx, f)
	if err != nil || content == nil || kube.StatusHandle(content) == f.Snapshot.ID {
		return err
	}
	if _, err := w.Engine.Describe(engine.Source{ID: f.Snapshot.ID, Snapshot: true}); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	own := map[string]string{volume.TopologyKey: volume.TopologyValue(w.Node), kube.ManagedByLabel: w.Sidecar}
	if err := w.Client.SnapshotContents().Label(ctx, content, own); err != nil {
		return err
	}
	return w.rename(ctx, f, kube.StatusHandle(content), f.Snapshot.ID)
}

// send fills a follower's draft.
func (w *sender) send(ctx context.Context, to string, f follower) error {
	select {
	case w.sending <- struct{}{}:
		defer func() { <-w.sending }()
	case <-ctx.Done():
		return ctx.Err()
	}
	opened, err := w.Peers.Receive(ctx, to, f.Follower)
	if err != nil {
		return err
	}
	defer opened.Close()
	conn := &metered{ReadWriteCloser: opened, sender: w, done: ctx.Done(), left: f.Bytes - 1}
	if f.Snapshot != nil {
		return w.Engine.SendCopy(ctx, engine.Source{ID: f.Snapshot.ID, Snapshot: true}, conn)
	}
	return w.Engine.InHistory(ctx, w.source, false, func(ctx context.Context, history *linux.Dir) error {
		repository, err := history.Sub(backup.LocalRepository)
		if err != nil {
			return err
		}
		defer repository.Close()
		send := stream.NewSender(tree.Place{Dir: repository}, conn, mirror.Options{})
		defer send.Close()
		if _, err := send.Pass(ctx, mirror.Idle); err != nil {
			return err
		}
		return send.Finish(ctx)
	})
}

// metered counts a stream down in Pending, and keeps it to its move's rate.
type metered struct {
	io.ReadWriteCloser
	sender *sender
	done   <-chan struct{}
	left   int64 // of what it may count down
}

// comparedPerByte is how many bytes of a draft one byte of its sums stands for.
const comparedPerByte = mirror.BlockBytes / 32

func (m *metered) count(bytes int) (rate int64) {
	m.sender.withLeaving(m.sender.source, func(l *leaving) {
		counted := max(min(int64(bytes), m.left, l.bytesLeft-1), 0)
		m.left, l.bytesLeft, rate = m.left-counted, l.bytesLeft-counted, l.rate
	})
	return rate
}

func (m *metered) Read(p []byte) (int, error) {
	n, err := m.ReadWriteCloser.Read(p)
	m.count(n * comparedPerByte)
	return n, err
}

func (m *metered) Write(p []byte) (int, error) {
	n, err := m.ReadWriteCloser.Write(p)
	if rate := m.count(n); rate > 0 && err == nil {
		select {
		case <-time.After(time.Duration(n) * time.Second / time.Duration(rate)):
		case <-m.done:
			err = errors.New("the stream was ended")
		}
	}
	return n, err
}
