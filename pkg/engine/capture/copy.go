package capture

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/engine/catalog"
	"github.com/localpath-csi/localpath-csi/pkg/engine/space"
	"github.com/localpath-csi/localpath-csi/pkg/engine/task"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/host/pause"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
)

// CopyTo makes to equal to the origin at one instant, holding its writers for at most limit at a time.
func (o *Origin) CopyTo(
	ctx context.Context, to tree.Place, options mirror.Options, limit time.Duration, progress *task.Progress,
) (bytes int64, err error) {
	err = o.open(ctx, func(ctx context.Context, o opened) error {
		passer, stamps := &mirrorPasser{progress: progress}, o.stamping()
		options.Progress, options.OnRead, options.MmapTimes = passer.noteCopied, passer.noteRead, stamps
		passer.copy = mirror.NewCopy(o.from, to, options)
		progress.Expected.Store(o.Store.Entry(o.Volume).Usage.Bytes)
		search := search{group: group{o}, passer: passer, limit: limit, progress: progress, stamps: stamps}
		if err := search.run(ctx); err != nil {
			return err
		}
		bytes = passer.last.Bytes
		o.logCopied(passer.passes, bytes, progress)
		return o.checkSize()
	})
	return bytes, err
}

func (o *Origin) logCopied(passes int, bytes int64, progress *task.Progress) {
	klog.InfoS("Copied "+catalog.Noun(o.Volume), "volume", o.Volume.ID, "passes", passes,
		"paused", time.Duration(progress.Paused.Load()), "bytes", bytes)
}

// mirrorPasser makes the passes of a copy on this node.
type mirrorPasser struct {
	copy     *mirror.Copy
	progress *task.Progress
	passes   int
	last     mirror.Result

	mu   sync.Mutex
	read []linux.FileID // by the last pass, unless that was Live
	live bool
}

func (p *mirrorPasser) noteCopied(bytes int64) {
	if p.passes == 1 {
		p.progress.Copied.Add(bytes)
	}
}

func (p *mirrorPasser) noteRead(file linux.FileID) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.live {
		p.read = append(p.read, file)
	}
}

func (p *mirrorPasser) Pass(ctx context.Context, mode mirror.Mode) (exact bool, err error) {
	p.passes, p.read, p.live = p.passes+1, nil, mode == mirror.Live
	p.last, err = p.copy.Pass(ctx, mode)
	return p.last.Exact, err
}

func (p *mirrorPasser) HasRead(_ context.Context, files []linux.FileID) (bool, error) {
	set := sets.New(files...)
	return set.HasAny(p.read...), nil
}

// Reflink makes the grant's draft a reflink of the origin's whole file. That is one instant even if the writers cannot
// be held: it is then what a power cut would have left.
func (o *Origin) Reflink(
	ctx context.Context, r backend.Reflinker, g *space.Grant, limit time.Duration, progress *task.Progress,
) (bytes int64, err error) {
	draft := o.Store.Draft(g.Draft)
	reserveFor := func(data backend.Data) (err error) {
		if bytes, err = r.Written(data); err != nil || bytes <= g.Shared() {
			return err
		}
		return g.Reserve(bytes-g.Shared(), true)
	}
	err = o.open(ctx, func(ctx context.Context, o opened) error {
		share := func() error {
			if err := o.backend.Flush(o.data); err != nil {
				return err
			}
			return r.Share(o.data, draft)
		}
		if !o.Volume.Block {
			if err := o.from.Dir.SyncFilesystem(); err != nil {
				return err
			}
		}
		if err := reserveFor(o.data); err != nil {
			return err
		}
		err := pause.ErrCannotHold
		if limit > 0 {
			err = group{o}.hold(ctx, limit, progress, func(context.Context, mirror.Mode) error { return share() })
		}
		if errors.Is(err, pause.ErrCannotHold) || errors.Is(err, pause.ErrTooLong) {
			err = share()
		}
		return cmp.Or(err, o.checkSize())
	})
	if err == nil {
		err = r.Settle(draft)
	}
	if err != nil {
		return 0, err
	}
	o.logCopied(1, bytes, progress)
	err = reserveFor(draft)
	return bytes, err
}
