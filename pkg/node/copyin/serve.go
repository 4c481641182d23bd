// Package copyin is the nodes' part of `kubectl localpath adopt --copy`. Serve is the program of a pod that has both
// volumes mounted, so it works with any driver and needs no running one.
package copyin

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
)

const reportInterval = time.Second

// Serve does a pass for each order, until the input ends or has been silent for too long.
func Serve(ctx context.Context, c *Copier, input io.Reader, output io.Writer, silence time.Duration) error {
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	orders := make(chan nodeapi.CopyOrder, 1)
	watchdog := time.AfterFunc(silence, func() { stop(errors.New("the plugin has stopped answering")) })
	defer watchdog.Stop()
	go func() {
		for lines := json.NewDecoder(input); ctx.Err() == nil; watchdog.Reset(silence) {
			var order nodeapi.CopyOrder
			if err := lines.Decode(&order); err != nil {
				stop(err)
			} else if order.Pass != "" {
				orders <- order
			}
		}
	}()
	for {
		select {
		case order := <-orders:
			if err := carryOut(ctx, c, order, json.NewEncoder(output)); err != nil {
				return err
			}
		case <-ctx.Done():
			if cause := context.Cause(ctx); !errors.Is(cause, io.EOF) {
				return cause
			}
			return nil
		}
	}
}

// carryOut does not wait for a pass that is to stop, since a hung file server may never let it.
func carryOut(ctx context.Context, c *Copier, order nodeapi.CopyOrder, reports *json.Encoder) error {
	done := make(chan error, 1)
	go func() { done <- c.Pass(ctx, order) }()
	ticker := time.NewTicker(reportInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-ticker.C:
			if err := reports.Encode(c.report()); err != nil {
				return err
			}
		case err := <-done:
			report := c.report()
			if report.Done = true; err != nil {
				report.Error = err.Error()
			}
			return reports.Encode(report)
		}
	}
}
