package pause

import (
	"context"
	"errors"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func TestWritersRunAgainHoweverTheWorkEnds(t *testing.T) {
	onEachVersion(t, func(t *testing.T, n *node) {
		pod, p := n.startPod(groupA), n.open()
		stuck := func(ctx context.Context) error { //nolint:unparam // late work fails even if it reports success
			<-ctx.Done()
			pod.wantRunning()
			return nil
		}
		_, err := p.Pods(t.Context(), mountsOf(uidA), 200*time.Millisecond, stuck)
		wantError(t, err, ErrTooLong, "200ms")

		ctx, cancel := context.WithCancel(t.Context())
		_, err = p.Pods(ctx, mountsOf(uidA), ample, func(ctx context.Context) error { cancel(); return stuck(ctx) })
		wantError(t, err, context.Canceled, "")

		_, err = p.Pods(t.Context(), mountsOf(uidA), ample, func(context.Context) error { return unix.ENOSPC })
		wantError(t, err, unix.ENOSPC, "")
		pod.wantRunning()

		func() {
			defer func() { _ = recover() }()
			_, _ = p.Pods(t.Context(), mountsOf(uidA), ample, do(func() { panic("a fault") }))
		}()
		pod.wantRunning()

		_, err = p.Pods(t.Context(), mountsOf(uidA), ample, func(ctx context.Context) error {
			p.Close()
			return stuck(ctx)
		})
		wantError(t, err, context.Canceled, "")
		_, err = p.Pods(t.Context(), mountsOf(uidA), ample, never(t))
		wantError(t, err, context.Canceled, "")
	})
}

func TestPausesTakeTurns(t *testing.T) {
	onEachVersion(t, func(t *testing.T, n *node) {
		pod, p := n.startPod(groupA), n.open()
		var inside atomic.Int32
		var group sync.WaitGroup
		for range 4 {
			group.Go(func() {
				_, err := p.Pods(t.Context(), mountsOf(uidA), ample, func(context.Context) error {
					defer inside.Add(-1)
					if inside.Add(1) > 1 {
						return errors.New("two pauses at once")
					}
					pod.wantStill()
					return nil
				})
				if err != nil {
					t.Error(err)
				}
			})
		}
		group.Wait()
		pod.wantRunning()
	})
}

func TestAFailedThawIsTriedAgainAndKeepsItsNote(t *testing.T) {
	onEachVersion(t, func(t *testing.T, n *node) {
		var failing atomic.Bool
		n.hook = func(string, string) error {
			if failing.Load() {
				return unix.EIO
			}
			return nil
		}
		pod, p := n.startPod(groupA), n.open()
		_, err := p.Pods(t.Context(), mountsOf(uidA), ample, do(func() { failing.Store(true) }))
		wantError(t, err, unix.EIO, "still paused")
		_, err = p.Pods(t.Context(), mountsOf(uidB), ample, never(t))
		wantError(t, err, ErrCannotHold, "an earlier pause")
		p.Close()
		p = n.open()
		if pod.wantStill(); !n.noted() {
			t.Fatal("the note is gone")
		}

		failing.Store(false)
		pod.wantRunning()
		_, err = p.Pods(t.Context(), mountsOf(uidA), ample, do(pod.wantStill))
		must(t, err)
	})
}

func TestAFullStateFolder(t *testing.T) {
	for _, fstype := range []string{"ext4", "xfs"} {
		t.Run(fstype+" still takes the note", func(t *testing.T) {
			n := newNode(t).withCgroups("")
			n.state = newImage(t, fstype).Path
			pod, p := n.startPod(groupA), n.open()
			testenv.Fill(t, n.state)
			_, err := p.Pods(t.Context(), mountsOf(uidA), ample, do(pod.wantStill))
			must(t, err)
		})
	}
	t.Run("that never had room stops the pause", func(t *testing.T) {
		n := newNode(t).withCgroups("")
		n.state = newImage(t, "ext4").Path
		testenv.Fill(t, n.state)
		n.makeGroup(groupA)
		_, err := n.open().Pods(t.Context(), mountsOf(uidA), ample, never(t))
		wantError(t, err, ErrCannotHold, "make room")
		if n.groupAFrozen() {
			t.Fatal("the pod is frozen")
		}
	})
}

func TestAHalfWrittenNoteIsDropped(t *testing.T) {
	for _, text := range []string{"", "\x00\x00", `{"cgroups":[{"path":"/sys`} {
		n := newNode(t)
		testenv.Write(t, filepath.Join(n.state, noteName), text)
		if n.open(); n.noted() {
			t.Errorf("%q is still there", text)
		}
	}
}
