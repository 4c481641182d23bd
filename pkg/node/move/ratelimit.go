package move

import (
	"context"
	"io"
	"sync/atomic"

	"golang.org/x/time/rate"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
)

const (
	burstBytes = 256 << 10
	// A limited write goes in pieces of a tenth of a second, so that a new rate applies soon.
	piecesPerSecond = 10
)

// rateLimit limits all the streams of one move together.
type rateLimit struct {
	bytesPerSecond atomic.Int64
	limiter        *rate.Limiter
}

func newRateLimit() *rateLimit { return &rateLimit{limiter: rate.NewLimiter(rate.Inf, burstBytes)} }

// follow lifts the limit once the pod may be waiting.
func (l *rateLimit) follow(m *v1alpha1.VolumeMove) {
	if m.Status.Phase != v1alpha1.MoveCopying || m.Spec.BytesPerSecond <= 0 {
		l.bytesPerSecond.Store(0)
		return
	}
	l.limiter.SetLimit(rate.Limit(m.Spec.BytesPerSecond))
	l.bytesPerSecond.Store(m.Spec.BytesPerSecond)
}

type limitedConn struct {
	io.ReadWriteCloser
	wait  func(n int) error
	limit *rateLimit
}

func (l *rateLimit) wrap(ctx context.Context, conn io.ReadWriteCloser) io.ReadWriteCloser {
	return limitedConn{conn, func(n int) error { return l.limiter.WaitN(ctx, n) }, l}
}

func (c limitedConn) Write(data []byte) (written int, err error) {
	for written < len(data) && err == nil {
		piece := data[written:]
		if limit := c.limit.bytesPerSecond.Load(); limit > 0 {
			piece = piece[:min(int64(len(piece)), max(limit/piecesPerSecond, 1), burstBytes)]
			if err := c.wait(len(piece)); err != nil {
				return written, err
			}
		}
		var n int
		n, err = c.ReadWriteCloser.Write(piece)
		written += n
	}
	return written, err
}
