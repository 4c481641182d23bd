package history

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
)

func TestOnlyWorkThatHasStalledLosesItsSlot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		all := make(slots, 1)
		first := all.try()
		progress := first.watch(ignoreProgress)
		for range 5 {
			time.Sleep(stallTimeout / 2)
			progress(nodeapi.Progress{})
		}
		start, stage := time.Now(), ""
		second, err := all.take(t.Context(), func(p nodeapi.Progress) { stage = p.Stage })
		if err != nil || time.Since(start) != stallTimeout || stage != nodeapi.Queued {
			t.Fatalf("got a slot after %v, in stage %q: %v", time.Since(start), stage, err)
		}
		if first.give(); all.try() != nil {
			t.Fatal("work that had lost its slot has freed another's")
		}
		second.give()
	})
}
