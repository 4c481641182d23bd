package move

import (
	"context"
	"io"
	"sync/atomic"

	"golang.org/x/time/rate"

	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
)

const (
	burstBytes = 256 << 10
	// A paced write goes in pieces of a tenth of a second, so that a new rate applies soon.
	piecesPerSecond = 10
)

// pace limits all the streams of one move together.
type pace struct {
	bytesPerSecond atomic.Int64
	limiter        *rate.Limiter
}

func newPace() *pace { return &pace{limiter: rate.NewLimiter(rate.Inf, burstBytes)} }

// follow lifts the limit once the pod may be waiting.
func (p *pace) follow(j *movestore.Journal) {
	if j.Phase != movestore.Copying || j.BytesPerSecond <= 0 {
		p.bytesPerSecond.Store(0)
		return
	}
	p.limiter.SetLimit(rate.Limit(j.BytesPerSecond))
	p.bytesPerSecond.Store(j.BytesPerSecond)
}

type pacedConn struct {
	io.ReadWriteCloser
	wait func(n int) error
	pace *pace
}

func (p *pace) limit(ctx context.Context, conn io.ReadWriteCloser) io.ReadWriteCloser {
	return pacedConn{conn, func(n int) error { return p.limiter.WaitN(ctx, n) }, p}
}

func (c pacedConn) Write(data []byte) (written int, err error) {
	for written < len(data) && err == nil {
		piece := data[written:]
		if limit := c.pace.bytesPerSecond.Load(); limit > 0 {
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
