package admin

import (
	"cmp"
	"context"
	"errors"
	"io"
	"strings"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/noderpc"
	"github.com/localpath-csi/localpath-csi/pkg/archive"
	"github.com/localpath-csi/localpath-csi/pkg/archive/tartree"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// A caller that has stopped reading or writing holds a cancelled stream's volume for this long.
const closeDelay = 5 * time.Second

// closeAfter interrupts conn some time after ctx has ended, unless stop comes first. Until then the caller can be
// told why.
func closeAfter(ctx context.Context, conn io.Closer) (stop func() bool) {
	return context.AfterFunc(ctx, func() { time.AfterFunc(closeDelay, func() { _ = conn.Close() }) })
}

func (s server) export(_ context.Context, id volume.ID) (noderpc.StreamFunc[nodeapi.Exported], error) {
	return func(ctx context.Context, conn io.ReadWriteCloser) (result nodeapi.Exported, err error) {
		err = s.engine.Read(ctx, id, func(ctx context.Context, v engine.Volume, from tree.Place) error {
			defer closeAfter(ctx, conn)()
			out := &countingWriter{ctx: ctx, to: conn}
			leftOut, err := tartree.Pack(ctx, out, from, archive.Label{Size: v.Size, Hard: v.Hard(), Block: v.Block})
			result = nodeapi.Exported{Bytes: out.bytes, LeftOut: nodeapi.LeftOut(leftOut)}
			return err
		})
		if err == nil {
			klog.InfoS("Exported volume", "volume", id, "bytes", result.Bytes)
		}
		return result, err
	}, nil
}

// countingWriter also stops a long file when ctx ends.
type countingWriter struct {
	ctx   context.Context
	to    io.Writer
	bytes int64
}

func (c *countingWriter) Write(p []byte) (int, error) {
	if err := c.ctx.Err(); err != nil {
		return 0, err
	}
	n, err := c.to.Write(p)
	c.bytes += int64(n)
	return n, err
}

// Export writes one instant of a volume as an archive, which has an end only if there is no error.
func Export(ctx context.Context, stateDir string, id volume.ID, to io.Writer) (result nodeapi.Exported, err error) {
	conn, err := noderpc.Export.Open(ctx, Target(stateDir), id)
	if err != nil {
		return result, err
	}
	defer conn.Close()
	finish := sync.OnceValue(func() (err error) {
		result, err = conn.Result()
		return err
	})
	err = archive.Relay(to, conn, func(int64) error { return finish() })
	if conn.Ended() { // so the driver knows why
		err = cmp.Or(finish(), err)
	}
	if errors.Is(err, errNoDriver) || errors.Is(err, archive.ErrBrokeOff) {
		err = errors.New("the driver stopped before the archive's end: try again")
	}
	return result, err
}

func importRequest(asked nodeapi.Import) (engine.Request, error) {
	class, err := volume.ParseClass(asked.Parameters)
	if err == nil {
		class, err = class.WithAccess(asked.Block, "")
	}
	class.Claim = asked.Claim
	return engine.Request{
		Name: asked.Name, Size: engine.SizeRange{Required: asked.Size}, Class: class,
		Unclaimed: &volume.ClaimDetails{
			UID: strings.TrimPrefix(asked.Name, "pvc-"), Class: asked.Class, ClassAnnotations: asked.ClassAnnotations,
		},
	}, errors.Join(err, asked.Claim.Check())
}

func (s server) keepUnlessProvisional(asked nodeapi.Import, made volume.ID) error {
	if asked.Provisional {
		return nil
	}
	return s.engine.ClearNew(made)
}

func (s server) importVolume(_ context.Context, asked nodeapi.Import) (noderpc.StreamFunc[nodeapi.Imported], error) {
	request, err := importRequest(asked)
	return func(ctx context.Context, conn io.ReadWriteCloser) (imported nodeapi.Imported, err error) {
		fill := func(ctx context.Context, to tree.Place, reserve func(int64, bool) error) error {
			defer closeAfter(ctx, conn)()
			leftOut, err := tartree.Unpack(ctx, conn, to, reserve)
			imported.LeftOut = nodeapi.LeftOut(leftOut)
			return err
		}
		v, err := s.engine.Fill(ctx, request, fill)
		if err != nil {
			return imported, err
		}
		imported.Volume = describeVolume(v)
		return imported, s.keepUnlessProvisional(asked, v.ID)
	}, err
}

// Import makes a volume of an archive. After a failure, content may still be read.
func Import(ctx context.Context, stateDir string, request nodeapi.Import, content io.Reader) (nodeapi.Imported, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	conn, err := noderpc.Import.Open(ctx, Target(stateDir), request)
	if err != nil {
		return nodeapi.Imported{}, err
	}
	defer conn.Close()
	go func() {
		// A write fails when the driver has answered, and its answer says why.
		if _, err := io.Copy(conn, content); err == nil {
			_ = conn.CloseWrite()
		} else if !errors.Is(err, noderpc.ErrBrokeOff) {
			cancel(err)
		}
	}()
	return conn.Result()
}
