package pvswap

import (
	"context"
	"errors"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/kube"
)

// eagerness is how long a journal is polled before it falls back on the queue's back-off. Its claim may be Lost
// meanwhile.
const eagerness = 10 * time.Second

// Through is the Cluster that the daemon's client reaches, with its journals in a namespace.
func Through(client *kube.Client, namespace string) Cluster {
	return Cluster{
		Journals: client.ConfigMaps(namespace),
		Volumes:  client.Volumes(),
		Claims:   func(namespace string) Objects[*corev1.PersistentVolumeClaim] { return client.Claims(namespace) },
	}
}

// Run carries out the journals of a namespace until ctx ends.
func Run(ctx context.Context, client *kube.Client, namespace string) {
	cluster := Through(client, namespace)
	var restoring sync.WaitGroup
	defer restoring.Wait()
	restoring.Go(func() {
		client.Volumes().Run(ctx, kube.Reconciler[*corev1.PersistentVolume]{
			Job: "restore a journal", Labels: BackupLabel, Reconcile: cluster.watchOver,
		})
	})
	client.ConfigMaps(namespace).Run(ctx, kube.Reconciler[*corev1.ConfigMap]{
		Job:    "replace a PV",
		Labels: JournalLabel,
		Reconcile: func(ctx context.Context, stored *corev1.ConfigMap) error {
			return cluster.carryOut(ctx, stored.Name)
		},
	})
}

// watchOver sees to it that a backup's journal exists, for as long as the backup does.
func (c Cluster) watchOver(ctx context.Context, backup *corev1.PersistentVolume) error {
	stored := BackupOf(backup)
	if stored == nil {
		return nil
	}
	if _, err := c.GetJournal(ctx, stored.Name); ignoreNotFound(err) != nil {
		return err
	}
	return kube.ErrWaiting
}

func (c Cluster) carryOut(ctx context.Context, name string) error {
	for start := time.Now(); ; time.Sleep(pollInterval) {
		err := c.Advance(ctx, name)
		if errors.Is(err, ErrUnreadable) {
			klog.ErrorS(err, "Leaving a journal alone")
			return nil
		}
		if errors.Is(err, errOwned) {
			return kube.ErrWaiting // to look again whether the owner is still there
		}
		if soon := errors.Is(err, ErrWaiting) || apierrors.IsConflict(err) || apierrors.IsNotFound(err); !soon ||
			time.Since(start) > eagerness {
			return err
		}
	}
}
