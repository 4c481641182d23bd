package engine

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"sync"

	"github.com/localpath-csi/localpath-csi/pkg/engine/catalog"
	"github.com/localpath-csi/localpath-csi/pkg/engine/pool"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
	"github.com/localpath-csi/localpath-csi/tests/treetest"
)

// protected is a group of volumes on one node, and their standbys on another.
type protected struct {
	from, to  *node
	primaries []Volume
	standbys  []volume.ID
	sender    RoundSender
	wire      *cutWire
	hangUp    func() error // gives the receiver's error
}

func protect(from, to *node, primaries ...Volume) *protected {
	p := &protected{from: from, to: to, primaries: primaries, hangUp: func() error { return nil }}
	from.t.Cleanup(func() { _ = p.hangUp() })
	p.follow()
	return p
}

// follow makes the standbys, or gives them the sizes that their primaries have now.
func (p *protected) follow() {
	p.from.t.Helper()
	_, p.standbys = p.hangUp(), nil
	for i, v := range p.primaries {
		v, err := p.from.Get(v.ID)
		testenv.Must(p.from.t, err)
		made, err := p.to.CreateStandby(p.to.t.Context(), v.Volume, v.UsedBytes)
		testenv.Must(p.to.t, err)
		p.primaries[i], p.standbys = v, append(p.standbys, made.ID)
	}
}

func (p *protected) connect() (err error) {
	_ = p.hangUp()
	near, far := net.Pipe()
	received, to := make(chan error, 1), p.to.Engine
	go func() {
		defer far.Close()
		received <- to.ReceiveRounds(p.to.t.Context(), p.standbys, "token", far, func() {})
	}()
	p.hangUp = sync.OnceValue(func() error { _ = near.Close(); return <-received })
	var group []*volume.Volume
	for _, v := range p.primaries {
		group = append(group, v.Volume)
	}
	p.wire = &cutWire{ReadWriteCloser: near, limit: 1 << 62}
	p.sender, err = p.from.SendRounds(group, p.wire)
	return err
}

// tryRound has a connection of its own.
func (p *protected) tryRound() error {
	err := p.connect()
	if err == nil {
		_, err = p.sender.Round(p.from.t.Context())
	}
	if reason := p.hangUp(); err != nil {
		err = errors.Join(err, reason)
	}
	return err
}

func (p *protected) round() {
	p.from.t.Helper()
	testenv.Must(p.from.t, p.from.patiently(p.tryRound))
}

// inside calls use with the path of a volume's root, or of its raw image, in whatever state it is.
func (n *node) inside(id volume.ID, use func(path string)) {
	n.t.Helper()
	testenv.Must(n.t, n.patiently(func() error {
		return n.change(id, catalog.Any, func(s *pool.Store, v *volume.Volume) error {
			return (&standby{store: s, volume: v}).Read(func(at tree.Place) error {
				use(linux.ProcPath(at.Dir.Fd()) + "/" + at.Name)
				return nil
			})
		})
	}))
}

func (n *node) inventory(id volume.ID) (lines []string) {
	n.t.Helper()
	n.inside(id, func(path string) {
		if content, err := os.ReadFile(path); err == nil {
			lines = []string{fmt.Sprintf("%x", sha256.Sum256(content))}
		} else {
			lines = treetest.Inventory(n.t, path)
		}
	})
	return lines
}

// stamp gives every primary a new content, with files that come, go and are patched.
func (p *protected) stamp(text string) {
	t := p.from.t
	for _, v := range p.primaries {
		p.from.inside(v.ID, func(path string) {
			if !v.Block {
				testenv.Must(t, os.RemoveAll(path+"directory"))
				testenv.Write(t, path+"directory/"+text, text)
				path += "data"
			}
			testenv.Must(t, errors.Join(treetest.Overwrite(path, []byte(text), 0),
				treetest.Overwrite(path, []byte(text), 200<<10)))
		})
	}
}

func (p *protected) sources() (all []string) {
	for _, v := range p.primaries {
		all = append(all, p.from.inventory(v.ID)...)
	}
	return all
}

func (p *protected) copies() (all []string) {
	for _, id := range p.standbys {
		all = append(all, p.to.inventory(id)...)
	}
	return all
}

func (p *protected) wantCaughtUp() {
	p.from.t.Helper()
	if got, want := p.copies(), p.sources(); !slices.Equal(got, want) {
		p.from.t.Fatalf("the standbys have\n%q\nand the primaries\n%q", got, want)
	}
}

func (p *protected) state(member int) volume.StandbyCopy {
	p.to.t.Helper()
	v, err := p.to.get(p.standbys[member], catalog.Any)
	testenv.Must(p.to.t, err)
	return *v.Standby
}

func (n *node) promote(id volume.ID, move string) (promoted Volume, err error) {
	err = n.patiently(func() (err error) {
		promoted, err = n.Promote(n.t.Context(), Promotion{ID: id, Move: move})
		return err
	})
	return promoted, err
}

func (n *node) wantNothingLeft() {
	n.t.Helper()
	n.wantNoLeaks()
	n.wantOnly()
	testenv.Eventually(n.t, func() error {
		return linux.IgnoreMissing(testenv.Holds(n.disk + "/.localpath/history"))
	})
}
