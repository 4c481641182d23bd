package history

import (
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
)

func TestAHungShareAtMostDoublesTheWork(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		all := (&Service{ShareHangs: func() bool { return true }}).newSlots(2)
		var started []*slot
		for range 20 {
			if taken := all.try(); taken != nil {
				started = append(started, taken)
			}
			time.Sleep(hungTimeout)
		}
		if len(started) != 4 {
			t.Errorf("%d have started", len(started))
		}
		for _, taken := range started {
			taken.give()
		}
		if synctest.Wait(); len(all.running)+len(all.aside) != 0 {
			t.Error("work that has ended still counts")
		}
	})
}

func TestOnlyWorkThatHasStalledLosesItsSlot(t *testing.T) {
	for name, c := range map[string]struct {
		shareHangs bool
		patience   time.Duration
	}{"on a disk": {false, stallTimeout}, "beside a share that hangs": {true, hungTimeout}} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var hangs atomic.Bool
				all := (&Service{ShareHangs: hangs.Load}).newSlots(1)
				first := all.try()
				hangs.Store(c.shareHangs)
				progress := first.watch(ignoreProgress)
				for range 5 {
					time.Sleep(c.patience / 2)
					progress(nodeapi.Progress{})
				}
				start, stage := time.Now(), ""
				second, err := all.take(t.Context(), func(p nodeapi.Progress) { stage = p.Stage })
				if err != nil || time.Since(start) != c.patience || stage != nodeapi.Queued {
					t.Fatalf("got a slot after %v, in stage %q: %v", time.Since(start), stage, err)
				}
				if first.give(); all.try() != nil {
					t.Fatal("work that had lost its slot has freed another's")
				}
				second.give()
			})
		})
	}
}
