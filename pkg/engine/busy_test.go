package engine

import (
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
		"an amendment that hangs":   {true, false, time.Hour, amendmentWait, true},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var set busySet
				release, err := set.take("volume", "v", c.firstAmends)
				testenv.Must(t, err)
				defer time.AfterFunc(c.held, release).Stop()
				start := time.Now()
				if _, err = set.take("volume", "v", c.secondAmends); c.busy {
					wantError(t, err, volume.ErrBusy)
				} else {
					testenv.Must(t, err)
				}
				if waited := time.Since(start); waited < c.waits || waited > c.waits+busyPoll {
					t.Errorf("it waited %v, want %v", waited, c.waits)
				}
			})
		})
	}
}
