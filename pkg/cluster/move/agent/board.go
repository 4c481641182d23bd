package agent

import (
	"context"
	"encoding/json"
	"maps"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/cluster/move/internal/journal"
)

const progressEvery = time.Second

// board holds a node's reports.
type board struct {
	mu      sync.Mutex
	reports map[string]journal.Report
	urgent  chan struct{}
}

func newBoard() *board {
	return &board{reports: map[string]journal.Report{}, urgent: make(chan struct{}, 1)}
}

// edit changes a report. Anything but a count of bytes is published at once.
func (b *board) edit(key string, change func(*journal.Report)) {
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

func (b *board) read() map[string]journal.Report {
	b.mu.Lock()
	defer b.mu.Unlock()
	return maps.Clone(b.reports)
}

// publish keeps the annotation current until ctx ends. Its first write clears what an earlier container has left.
func (b *board) publish(ctx context.Context, annotate func(ctx context.Context, key string, value *string) error) {
	var sent journal.Reports
	ticks := time.Tick(progressEvery)
	for failed := false; ; {
		now := journal.Reports{At: time.Now(), Volumes: b.read()}
		if sent.At.IsZero() || !maps.Equal(now.Volumes, sent.Volumes) || len(now.Volumes) > 0 && now.At.Sub(sent.At) > journal.Heartbeat-progressEvery {
			err := write(ctx, now, annotate)
			if sent = now; err != nil {
				sent = journal.Reports{}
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

func write(ctx context.Context, reports journal.Reports, annotate func(ctx context.Context, key string, value *string) error) error {
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	if len(reports.Volumes) == 0 {
		return annotate(ctx, journal.ReportsAnnotation, nil)
	}
	text, err := json.Marshal(reports)
	if err != nil {
		return err
	}
	return annotate(ctx, journal.ReportsAnnotation, new(string(text)))
}
