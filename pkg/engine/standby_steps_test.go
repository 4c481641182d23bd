package engine

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/soak"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

// The short run gives each mishap two steps by chance.
func TestStandbysHoldOneGenerationAfterAnyMishapAtAnyStep(t *testing.T) {
	t.Parallel()
	seed := soak.Seed(t)
	for i, c := range []struct {
		fstype string
		kinds  []kind
	}{
		{"ext4", []kind{softKind}}, {"xfs", []kind{softKind, rawKind}}, {"ext4", []kind{ext4Kind, softKind}},
	} {
		if c.kinds[0].name == ext4Kind.name && !soak.Long() { // each look into an image mounts it
			continue
		}
		t.Run(fmt.Sprint(c.fstype, "-", c.kinds[0].name, "-", len(c.kinds)), func(t *testing.T) {
			t.Parallel()
			r, random := startRig(t, c.fstype), rand.New(rand.NewPCG(uint64(seed), uint64(i)))
			var primaries []Volume
			for i, k := range c.kinds {
				primaries = append(primaries, r.peer.holding(fmt.Sprint("v", i), k, "first"))
			}
			s := &standbyRig{rig: r, protected: protect(r.peer, r.node, primaries...)}
			s.round()
			steps := s.sufferRound(mishaps[0], 0, false)
			for _, m := range mishaps {
				tried := random.Perm(steps)
				if !soak.Long() {
					tried = tried[:2]
				}
				for _, step := range tried {
					s.sufferRound(m, step+1, random.IntN(2) == 0)
				}
				soak.Survived(t, m.row, len(tried))
			}
		})
	}
}

type standbyRig struct {
	*rig
	*protected
	stamps int
}

// sufferRound gives the number of steps that the standby's node took.
func (s *standbyRig) sufferRound(m mishap, step int, promote bool) int {
	old := s.sources()
	s.stamps++
	s.stamp(fmt.Sprint("stamp-", s.stamps))
	before := s.state(0).Whole.ID
	var err error
	acknowledged := false
	steps := s.during(m, step, func() {
		err = s.tryRound()
		acknowledged = err == nil && !s.off.Load()
	})
	defer func() {
		if s.t.Failed() {
			s.t.Logf("%+v at step %d of %q gave %v", m, step, steps, err)
		}
	}()
	// What one member has settled on must hold for the others, whatever follows.
	for _, id := range slices.Backward(s.standbys) {
		if promote {
			_, err := s.promote(id, "move")
			testenv.Must(s.t, err)
		} else {
			testenv.Must(s.t, s.patiently(func() error { return s.SettleStandby(s.t.Context(), id) }))
		}
		if m.cut {
			s.cutPower()
			s.powerOn()
		}
		s.restart()
	}
	s.wantOneGeneration(before, old, acknowledged)
	s.round()
	s.wantCaughtUp()
	return len(steps)
}

func (s *standbyRig) wantOneGeneration(before string, old []string, acknowledged bool) {
	for i, id := range s.standbys {
		testenv.Must(s.t, s.Demote(id, ""))
		if state := s.state(i); state.Whole == nil || state.Next != nil || state.Whole.ID != s.state(0).Whole.ID {
			s.t.Fatalf("member %d has %+v, and the first %+v", i, state, s.state(0))
		}
	}
	switch {
	case s.state(0).Whole.ID != before:
		s.wantCaughtUp()
	case acknowledged:
		s.t.Fatal("a round that was acknowledged is lost")
	case !slices.Equal(s.copies(), old):
		s.t.Fatalf("the old generation is now\n%q\nand was\n%q", s.copies(), old)
	}
}

// The last step of a save is the sync that follows its rename.
func TestARoundWhoseRecordLandedThoughItFailedIsNotTakenForApplied(t *testing.T) {
	t.Parallel()
	r := startRig(t, "ext4")
	s := &standbyRig{rig: r, protected: protect(r.peer, r.node, r.peer.create("v"))}
	s.round()
	s.stamp("counted")
	r.fault.arm(0)
	s.round()
	steps := r.fault.arm(0)
	for i, step := range steps[1:] {
		if strings.HasPrefix(steps[i], "replace ") && strings.HasPrefix(step, "sync ") {
			s.sufferRound(mishap{err: unix.EIO}, i+2, false)
		}
	}
	if s.stamps != 3 {
		t.Errorf("%d saves in %q", s.stamps, steps)
	}
}

// The other test begins with a standby that is whole.
func TestAStandbyIsMadeAndPromotedAfterAnyMishapAtAnyStep(t *testing.T) {
	t.Parallel()
	r, random := startRig(t, "ext4"), rand.New(rand.NewPCG(uint64(soak.Seed(t)), 0))
	p := protect(r.peer, r.node, r.peer.create("v"))
	p.stamp("first")
	testenv.Must(t, r.DeleteStandby(p.standbys[0]))
	steps := r.sufferFirstRound(p, mishaps[0], 0)
	for _, m := range mishaps {
		tried := random.Perm(steps)
		if !soak.Long() {
			tried = tried[:2]
		}
		for _, step := range tried {
			r.sufferFirstRound(p, m, step+1)
		}
		soak.Survived(t, m.row, len(tried))
	}
}

func (r *rig) sufferFirstRound(p *protected, m mishap, step int) int {
	r.wantNothingLeft()
	create := func() error {
		made, err := r.CreateStandby(r.t.Context(), p.primaries[0].Volume, 0)
		if err == nil {
			p.standbys[0] = made.ID
		}
		return err
	}
	acknowledged := false
	steps := r.during(m, step, func() {
		if create() != nil {
			return
		}
		err := p.tryRound()
		if acknowledged = err == nil && !r.off.Load(); acknowledged {
			_, _ = r.Promote(r.t.Context(), Promotion{ID: p.standbys[0], Move: "move"})
		}
	})
	if !acknowledged {
		testenv.Eventually(r.t, create)
	}
	_, err := r.promote(p.standbys[0], "move")
	if !acknowledged && errors.Is(err, volume.ErrNotFound) {
		p.round()
		_, err = r.promote(p.standbys[0], "move")
	}
	if err != nil {
		r.t.Fatalf("after %+v at step %d of %q: %v", m, step, steps, err)
	}
	r.cutPower()
	r.reboot()
	p.wantCaughtUp()
	testenv.Must(r.t, r.DeleteIncoming(p.standbys[0]))
	return len(steps)
}

// during runs an operation with a mishap at one step, and gives its steps. The node runs again afterwards.
func (r *rig) during(m mishap, step int, operation func()) []string {
	if r.fault.become(m.err, m.lasting, nil); m.err == nil {
		r.fault.become(nil, false, r.cutPower)
	}
	r.fault.arm(step)
	if operation(); m.restart || m.err == nil {
		r.stop()
	}
	steps := r.fault.arm(0)
	if r.off.Load() {
		r.powerOn()
	}
	if r.Engine == nil {
		r.restart()
	}
	return steps
}
