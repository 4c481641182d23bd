package history

import (
	"errors"
	"testing"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

var noon = time.Date(2026, 3, 1, 12, 0, 0, 0, time.UTC)

const day = 24 * time.Hour

func record(schedule string, last time.Time) *volume.Volume {
	return &volume.Volume{
		Claim: shop("data"), Since: noon.Add(-30 * day), Parameters: settings{"backup": schedule},
		Binding: &volume.Binding{}, History: volume.History{Backups: volume.Run{Time: last}},
	}
}

// simulate polls each minute, and counts the runs. They take no time.
func simulate(tr *track, v *volume.Volume, from time.Time, span time.Duration) (runs int) {
	for now := from; now.Before(from.Add(span)); now = now.Add(time.Minute) {
		if tr.follow(v, nil, volume.Backups, now); tr.isDue(now) {
			tr.last.Time, runs = now, runs+1
		}
	}
	return runs
}

func TestANodeThatWasOffMakesOneRun(t *testing.T) {
	if runs := simulate(&track{}, record("0 3 * * *", noon.Add(-9*day)), noon, 12*time.Hour); runs != 1 {
		t.Errorf("it made %d", runs)
	}
}

func TestRunsGoOnAfterTheClockIsSetBack(t *testing.T) {
	for _, schedule := range []string{"0 3 * * *", "24h"} {
		tr, v := &track{}, record(schedule, noon)
		simulate(tr, v, noon, time.Hour)
		if runs := simulate(tr, v, noon.Add(-365*day), 2*day+time.Hour); runs != 2 {
			t.Errorf("%s made %d in two days", schedule, runs)
		}
	}
}

func TestARunIsLateOnlyOnceItHasHadItsTime(t *testing.T) {
	for name, c := range map[string]struct {
		before, v *volume.Volume
		after     time.Duration
	}{
		"on time":          {nil, record("1h", noon), 2 * time.Hour},
		"after a start":    {nil, record("1h", noon.Add(-day)), time.Hour},
		"a new annotation": {record("never", noon.Add(-day)), record("1h", noon.Add(-day)), time.Hour},
		"the first":        {nil, record("@weekly", time.Time{}), maxGrace},
	} {
		var tr track
		if c.before != nil {
			tr.follow(c.before, nil, volume.Backups, noon.Add(-day))
		}
		tr.follow(c.v, nil, volume.Backups, noon)
		if at := noon.Add(c.after); tr.isLate(noon) || tr.isLate(at) || !tr.isLate(at.Add(time.Second)) {
			t.Errorf("%s: it does not become late after %v", name, c.after)
		}
	}
}

func TestFailuresBackOff(t *testing.T) {
	var tr track
	for _, want := range []float64{30, 60, 120, 240, 480, 900, 900} {
		if tr.noteFailure(errors.New("no"), noon); tr.retryAt.Sub(noon).Seconds() != want {
			t.Errorf("it waits %v, want %vs", tr.retryAt.Sub(noon), want)
		}
	}
	tr = track{paused: 10 * time.Second}
	if tr.noteFailure(errors.New("no"), noon); tr.retryAt.Sub(noon) != 5*time.Minute {
		t.Errorf("after a pause it waits %v", tr.retryAt.Sub(noon))
	}
}
