package space

import (
	"sync"

	"github.com/localpath-csi/localpath-csi/pkg/disk"
	"github.com/localpath-csi/localpath-csi/pkg/engine/catalog"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	// Room is set aside in steps, so that a copy of many small files seldom has to look at the disk.
	grantStep = 32 << 20
	// A snapshot this small may use the share of the disk that is kept free.
	smallSnapshot = 64 << 20
)

// Grant gives one draft room as it is filled, and never what hard volumes have reserved.
type Grant struct {
	Account *Account
	Draft   *volume.Volume
	// OwesShared is set when the source is hard: its next write to a shared block will need a new one.
	OwesShared bool

	mu            sync.Mutex
	taken, shared int64
	ahead         int64 // set aside and not yet taken
	measured      bool
}

// Reserve is a mirror.Options.Reserve.
func (g *Grant) Reserve(bytes int64, shared bool) error {
	if shared && !g.OwesShared {
		return nil
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.Draft.Hard() {
		// The count is an estimate. It is needed on ext4, where root, and so this copy, may exceed a project quota.
		g.taken += bytes
		if g.taken > g.Draft.Size+g.Draft.Size/8+1<<20 {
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

// Shared is how much has been reserved for shared blocks. No Reserve may be running.
func (g *Grant) Shared() int64 { return g.shared }

func (g *Grant) extend(bytes int64) error {
	if !g.measured {
		g.Account.remeasureQuotas()
		g.measured = true
	}
	g.setAside(0)
	g.Account.MakeRoom(func(freed int64) error {
		if bytes > g.left(freed) {
			return g.noRoom()
		}
		return nil
	})
	g.Account.filesystem.placing.Lock()
	defer g.Account.filesystem.placing.Unlock()
	left := g.left(0)
	if bytes > left {
		return g.noRoom()
	}
	g.setAside(max(bytes, min(grantStep, left/2)))
	return nil
}

// left is what the draft may yet take, once so many more bytes are free.
func (g *Grant) left(freed int64) int64 {
	soft, hard, _ := g.Account.room(freed)
	if g.Draft.Snapshot {
		return min(soft-minSoftRoom, max(hard, smallSnapshot-g.taken))
	}
	return soft - minSoftRoom
}

func (g *Grant) setAside(bytes int64) {
	g.ahead = bytes
	g.Account.catalog.Update(g.Draft, func(e *catalog.Entry) { e.Granted = bytes + g.shared })
}

// End gives back what was set aside. Shared blocks stay owed through the record.
func (g *Grant) End() { g.Account.catalog.Update(g.Draft, func(e *catalog.Entry) { e.Granted = 0 }) }

func (g *Grant) noRoom() error {
	return volume.ErrNoSpace.Errorf("disk %s on node %s has no room for the copy, beside what hard volumes have "+
		"reserved and what is kept free: free space there, or delete older snapshots",
		g.Account.disk.Path(), g.Account.catalog.Node.Name)
}

func (g *Grant) tooSmall() error {
	if g.Draft.Move != "" {
		return volume.ErrOutOfRange.Errorf("the content does not fit in a hard size of %s on node %s: "+
			"grow the claim, and move it again", volume.FormatBytes(g.Draft.Size), g.Account.catalog.Node.Name)
	}
	return volume.ErrOutOfRange.Errorf("the content does not fit in a hard size of %s: "+
		"make the claim again with a larger request", volume.FormatBytes(g.Draft.Size))
}

// Explain turns the filesystem's own refusal of space into one that says what to do.
func (g *Grant) Explain(err error) error {
	switch {
	case !disk.IsFull(err):
		return err
	case g.Draft.Hard():
		return g.tooSmall()
	}
	return g.noRoom()
}
