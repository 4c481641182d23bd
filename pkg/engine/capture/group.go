package capture

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/engine/task"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
)

// group is origins of which one instant is wanted.
type group []opened

func (g group) any(holds func(opened) bool) bool { return slices.ContainsFunc(g, holds) }

func (g group) users() (all []string, _ error) {
	for _, o := range g {
		users, err := o.users()
		if err != nil {
			return nil, err
		}
		all = append(all, users...)
	}
	return all, nil
}

// hold runs work while no pod can write to any of the origins, or mount one.
func (g group) hold(
	ctx context.Context, limit time.Duration, progress *task.Progress, work func(context.Context, mirror.Mode) error,
) error {
	byID := func(a, b opened) int { return cmp.Compare(a.Volume.ID, b.Volume.ID) }
	for _, o := range slices.SortedFunc(slices.Values(g), byID) {
		unlock, err := o.lock(ctx)
		if err != nil {
			return err
		}
		defer unlock()
	}
	users, err := g.users()
	if err != nil {
		return err
	}
	var paused time.Duration
	held := func(ctx context.Context) error { return work(ctx, mirror.Held) }
	switch first := g[0]; {
	case len(users) == 0:
		return work(ctx, mirror.Idle)
	case len(g) == 1 && first.file && !first.Volume.Block:
		paused, err = first.capturer.Pauser.Filesystem(ctx, first.from.Dir, users, limit, held)
	default:
		paused, err = first.capturer.Pauser.Pods(ctx, users, limit, held)
	}
	progress.Paused.Add(int64(paused))
	return err
}

// Content is an origin as a Passer reads it.
type Content struct {
	From      tree.Place
	MmapTimes mirror.MmapTimes
}

// FindInstant has a Passer make passes until the last holds one instant of all origins. It says for how long their
// writers were held.
type FindInstant func(context.Context, Passer) (paused time.Duration, err error)

// OpenTogether calls use with the content of volumes that pods may go on using. A pause is as short as the
// strictest of them asks.
func OpenTogether(
	ctx context.Context, origins []*Origin, use func(context.Context, []Content, FindInstant) error,
) error {
	return openRest(ctx, nil, origins, func(ctx context.Context, g group) error {
		s := search{
			group: g, limit: g[0].Volume.MaxPause(), progress: &task.Progress{}, stamps: mirror.MmapTimesOnWrite,
		}
		var contents []Content
		for _, o := range g {
			content := Content{o.from, o.stamping()}
			contents = append(contents, content)
			s.limit, s.stamps = min(s.limit, o.Volume.MaxPause()), min(s.stamps, content.MmapTimes)
		}
		return use(ctx, contents, func(ctx context.Context, passer Passer) (time.Duration, error) {
			s.passer = passer
			err := s.run(ctx)
			for _, o := range g {
				err = cmp.Or(err, o.checkSize())
			}
			return time.Duration(s.progress.Paused.Load()), err
		})
	})
}

func openRest(ctx context.Context, open group, rest []*Origin, use func(context.Context, group) error) error {
	if len(rest) == 0 {
		return use(ctx, open)
	}
	return rest[0].open(ctx, func(ctx context.Context, o opened) error {
		return openRest(ctx, append(open, o), rest[1:], use)
	})
}

// Holder describes what still uses the origin, even without a mount of the driver's, or gives "".
func (o *Origin) Holder(ctx context.Context) (holder string, err error) {
	err = o.open(ctx, func(ctx context.Context, o opened) error {
		users, err := o.users()
		if len(users) > 0 {
			holder = "it is mounted at " + users[0]
		} else if err == nil {
			holder, err = o.holder(ctx)
		}
		return err
	})
	return holder, err
}
