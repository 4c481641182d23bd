package pvswap

import (
	"context"
	"errors"
	"time"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/kube"
)

// pollTimeout is how long a replacement is polled before the queue's back-off takes over. Its claim may be Lost.
const pollTimeout = 10 * time.Second

// Run carries out replacements until ctx ends.
func Run(ctx context.Context, client *kube.Client, namespace string) {
	client.Replacements().Run(ctx, kube.Reconciler[*Replacement]{
		Job: "replace a PV", Reconcile: New(client, namespace).reconcile,
	})
}

func (s Store) reconcile(ctx context.Context, r *Replacement) error {
	for start := time.Now(); ; time.Sleep(pollInterval) {
		err := s.Advance(ctx, r.Name)
		if errors.Is(err, ErrUnreadable) {
			klog.ErrorS(err, "Leaving a replacement alone")
			return nil
		}
		transient := errors.As(err, new(WaitError)) || kube.IsStale(err)
		if !transient || time.Since(start) > pollTimeout {
			return err
		}
	}
}
