package engine

import (
	"sync"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	// Room is set aside in steps, so that a copy of many small files seldom has to look at the disk.
	grantStep = 32 << 20
	// A snapshot this small may use the share of the disk that is kept free.
	smallSnapshot = 64 << 20
)

// grant gives one draft room as it is filled, and never what hard volumes have reserved.
type grant struct {
	s *store
	v *volume.Volume
	// owesShared is set when the source is hard: its next write to a shared block will need a new one.
	owesShared bool

	mu            sync.Mutex
	taken, shared int64
	ahead         int64 // set aside and not yet taken
	measured      bool
}

// reserve is a tree.Options.Reserve.
func (g *grant) reserve(bytes int64, shared bool) error {
	if shared && !g.owesShared {
		return nil
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.v.Hard() {
		// The count is an estimate. It is only there for ext4, whose quotas do not hold root.
		if g.taken += bytes; g.taken > g.v.Size+g.v.Size/8+1<<20 {
			return g.tooSmall()
		}
		return nil
	}
	if bytes > g.ahead {
		if err := g.extend(bytes); err != nil {
			return err
		}
	}
	g.taken, g.ahead = g.taken+bytes, g.ahead-max(bytes, 0)
	if shared {
		g.shared += bytes
	}
	return nil
}

func (g *grant) extend(bytes int64) error {
	if !g.measured {
		g.s.remeasureQuotas()
		g.measured = true
	}
	g.setAside(0)
	g.s.makeRoom(func(freed int64) error {
		if bytes > g.left(freed) {
			return g.noRoom()
		}
		return nil
	})
	locks := g.s.locks()
	locks.placing.Lock()
	defer locks.placing.Unlock()
	left := g.left(0)
	if bytes > left {
		return g.noRoom()
	}
	g.setAside(max(bytes, min(grantStep, left/2)))
	return nil
}

// left is what the draft may yet take, once so many more bytes are free.
func (g *grant) left(freed int64) int64 {
	room, _ := g.s.roomWith(freed) // a full disk has none
	if g.v.Snapshot {
		return min(room.soft-minSoftRoom, max(room.hard, smallSnapshot-g.taken))
	}
	return room.soft - minSoftRoom
}

func (g *grant) setAside(bytes int64) {
	g.ahead = bytes
	g.s.update(g.v, func(e *entry) { e.granted = bytes + g.shared })
}

// end gives back what was set aside. Shared blocks stay owed through the record.
func (g *grant) end() { g.s.update(g.v, func(e *entry) { e.granted = 0 }) }

func (g *grant) noRoom() error {
	return volume.ErrNoSpace.Errorf("disk %s on node %s has no room for the copy, "+
		"beside what hard volumes have reserved and what is kept free: "+
		"free space there, or delete older snapshots", g.s.disk.Path(), g.s.engine.options.Node)
}

func (g *grant) tooSmall() error {
	if g.v.Move != "" {
		return volume.ErrOutOfRange.Errorf("the content does not fit in a hard size of %s on node %s: "+
			"grow the claim, and move it again",
			volume.FormatBytes(g.v.Size), g.s.engine.options.Node)
	}
	return volume.ErrOutOfRange.Errorf("the content does not fit in a hard size of %s: "+
		"make the claim again with a larger request", volume.FormatBytes(g.v.Size))
}

// explain turns the filesystem's own refusal of space into one that says what to do.
func (g *grant) explain(err error) error {
	switch {
	case !isFull(err):
		return err
	case g.v.Hard():
		return g.tooSmall()
	}
	return g.noRoom()
}
