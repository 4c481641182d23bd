package move

import (
	"context"
	"encoding/json"
	"maps"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
)

const progressEvery = time.Second

// board holds a node's reports.
type board struct {
	mu      sync.Mutex
	reports map[string]movestore.Report
	urgent  chan struct{}
}

func newBoard() *board {
	return &board{reports: map[string]movestore.Report{}, urgent: make(chan struct{}, 1)}
}

// edit changes a report. Anything but a count of bytes is published at once.
func (b *board) edit(key string, change func(*movestore.Report)) {
	b.mu.Lock()
	defer b.mu.Unlock()
	before, existed := b.reports[key]
	after := before
	change(&after)
	b.reports[key] = after
	if before.Bytes = after.Bytes; before != after || !existed {
		select {
		case b.urgent <- struct{}{}:
		default:
		}
	}
}

func (b *board) erase(key string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.reports, key)
}

func (b *board) read() map[string]movestore.Report {
	b.mu.Lock()
	defer b.mu.Unlock()
	return maps.Clone(b.reports)
}

// publish keeps the annotation current until ctx ends. Its first write clears what an earlier container has left.
func (b *board) publish(ctx context.Context, annotate func(ctx context.Context, key string, value *string) error) {
	var sent movestore.Reports
	ticks := time.Tick(progressEvery)
	for failed := false; ; {
		now := movestore.Reports{At: time.Now(), Volumes: b.read()}
		if sent.At.IsZero() || !maps.Equal(now.Volumes, sent.Volumes) ||
			len(now.Volumes) > 0 && now.At.Sub(sent.At) > movestore.Heartbeat-progressEvery {
			err := write(ctx, now, annotate)
			if sent = now; err != nil {
				sent = movestore.Reports{}
				if !failed && len(now.Volumes) > 0 {
					klog.ErrorS(err, "Cannot report on moves yet")
				}
			}
			failed = err != nil
		}
		select {
		case <-ctx.Done():
			return
		case <-ticks:
		case <-b.urgent:
		}
	}
}

func write(
	ctx context.Context, reports movestore.Reports, annotate func(ctx context.Context, key string, value *string) error,
) error {
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	if len(reports.Volumes) == 0 {
		return annotate(ctx, movestore.ReportsAnnotation, nil)
	}
	text, err := json.Marshal(reports)
	if err != nil {
		return err
	}
	return annotate(ctx, movestore.ReportsAnnotation, new(string(text)))
}
