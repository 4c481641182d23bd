package restic

import (
	"cmp"
	"context"

	"golang.org/x/sync/errgroup"
)

// connections is how many requests are made at a time.
const connections = 4

func inParallel[T any](ctx context.Context, items []T, do func(context.Context, T) error) error {
	group, working := errgroup.WithContext(ctx)
	group.SetLimit(connections)
	for _, item := range items {
		if working.Err() != nil {
			break
		}
		group.Go(func() error { return do(working, item) })
	}
	return cmp.Or(group.Wait(), ctx.Err())
}

// buffers lends out a few large buffers. Unlike a sync.Pool it keeps them through a collection.
type buffers chan []byte

var packBuffers = make(buffers, connections+1)

// minBuffer is the least that is worth one. Small files fill the index, and their packs then need not take room too.
const minBuffer = 512 << 10

func (b buffers) take(size int) []byte {
	if size < minBuffer {
		return make([]byte, size)
	}
	select {
	case buffer := <-b:
		if cap(buffer) >= size {
			return buffer[:size]
		}
	default:
	}
	return make([]byte, size, max(size, packBytes+packSlack))
}

func (b buffers) give(buffer []byte) {
	if cap(buffer) < packBytes {
		return
	}
	select {
	case b <- buffer:
	default:
	}
}
