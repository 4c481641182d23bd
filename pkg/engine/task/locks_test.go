package task

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func TestAnAmendmentAndAnotherCallWaitForEachOther(t *testing.T) {
	for name, c := range map[string]struct {
		firstAmends, secondAmends bool
		held, waits               time.Duration
		busy                      bool
	}{
		"two other calls":           {false, false, time.Second, 0, true},
		"a call after an amendment": {true, false, time.Second, time.Second, false},
		"an amendment after a call": {false, true, time.Second, time.Second, false},
		"two amendments":            {true, true, time.Second, time.Second, false},
		"an amendment that hangs":   {true, false, time.Hour, UpdateTimeout, true},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var set Locks
				release, err := set.take(Volume, "v", c.firstAmends)
				testenv.Must(t, err)
				defer time.AfterFunc(c.held, release).Stop()
				start := time.Now()
				_, err = set.take(Volume, "v", c.secondAmends)
				if !c.busy {
					testenv.Must(t, err)
				} else if !errors.Is(err, volume.ErrBusy) {
					t.Fatalf("got %v, want busy", err)
				}
				if waited := time.Since(start); waited < c.waits || waited > c.waits+lockPoll {
					t.Errorf("it waited %v, want %v", waited, c.waits)
				}
			})
		})
	}
}
