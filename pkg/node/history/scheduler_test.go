package history

import (
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func (f *fixture) metrics() map[string]float64 {
	registry, values := prometheus.NewRegistry(), map[string]float64{}
	registry.MustRegister(f.Collector())
	families, err := registry.Gather()
	testenv.Must(f.t, err)
	for _, family := range families {
		for _, m := range family.GetMetric() {
			values[m.GetLabel()[0].GetValue()+":"+family.GetName()] = m.GetGauge().GetValue()
		}
	}
	return values
}

func TestDailyRunsAreSpreadAndRunTwoAtATime(t *testing.T) {
	t.Parallel()
	f := newFixture(t, "here", "", settings{"backup": "@daily"})
	midnight := time.Now().UTC().Truncate(day).Add(2 * day)
	for i := range 200 {
		v := f.add(fmt.Sprint("data-", i), nil)
		testenv.Must(t, f.Engine.NoteRun(v.ID, volume.Backups, volume.Run{Time: midnight.Add(-12 * time.Hour)}))
	}
	runs, byHour, most := map[trackKey]int{}, map[int]int{}, 0
	for now := midnight; now.Before(midnight.Add(12 * time.Hour)); now = now.Add(2 * time.Minute) {
		due, warnings := f.poll(now)
		taken := map[trackKey]*slot{}
		started := slices.DeleteFunc(due, func(key trackKey) bool {
			taken[key] = f.tryStart(key, now)
			return taken[key] == nil
		})
		most = max(most, len(started))
		for _, key := range started {
			runs[key]++
			byHour[now.Hour()]++
			f.tracks[key].last.Time = now
			taken[key].give()
		}
		if len(warnings) > 0 {
			t.Fatalf("at %v: %v", now, warnings)
		}
	}
	if len(runs) != 200 || slices.Max(slices.Collect(maps.Values(runs))) != 1 || most != runSlots ||
		slices.Max(slices.Collect(maps.Values(byHour))) > 50 {
		t.Errorf("%d claims ran, up to %d at a time, and by hour %v", len(runs), most, byHour)
	}
}

func TestANodeWithNoSchedulesDoesNothing(t *testing.T) {
	f := newFixture(t, "here", "", nil)
	_, err := f.provision(f.apply("data", nil))
	testenv.Must(t, err)
	f.start()()
	if due, warnings := f.poll(time.Now().Add(400 * day)); len(due)+len(warnings)+len(f.tracks)+len(f.metrics()) > 0 ||
		f.requests.Load() > 0 {
		t.Errorf("it has %v, and made %d requests", f.tracks, f.requests.Load())
	}
}

func TestANewClassCoversOldVolumesAndAnnotationsOverrideIt(t *testing.T) {
	f := newFixture(t, "here", "", nil)
	plain, never, own := f.add("plain", nil), f.add("never", settings{"backup": "never"}), f.add("own", nil)
	f.poll(time.Now())
	f.setClass(settings{"backup": "@daily"})
	f.annotate(own, settings{"backup": "6h", "backupKeep": "3d"})
	due, _ := f.poll(time.Now().Add(2 * day))
	if a, b := f.Describe(plain.ID, volume.Backups), f.Describe(own.ID, volume.Backups); len(due) != 2 ||
		a.Schedule != "@daily" || b.Schedule != "6h" || b.Keep != "3d" || f.Describe(never.ID, volume.Backups) != nil {
		t.Errorf("due are %v, with %+v and %+v", due, a, b)
	}
}

func TestAMistakeRaisesOneEvent(t *testing.T) {
	f := newFixture(t, "here", "", nil)
	f.add("data", settings{"backup": "daily"})
	stop := f.start()
	testenv.Eventually(t, func() error {
		events, err := f.api.Client.Events("shop").List(t.Context(), metav1.ListOptions{})
		if err == nil && len(events.Items) == 0 {
			return errors.New("no event yet")
		}
		return err
	})
	stop()
	if _, again := f.poll(time.Now().Add(time.Minute)); len(again) > 0 ||
		f.metrics()["data:localpath_backup_failing"] != 1 {
		t.Errorf("it warns of %v, with %v", again, f.metrics())
	}
	f.wantEvents("data:InvalidSchedule")
}

func TestAGroupRunsOnce(t *testing.T) {
	t.Parallel()
	f := newFixture(t, "here", "", settings{"snapshot": "1h"})
	a, b, c := f.add("a", nil), f.add("b", nil), f.add("c", nil)
	f.overdue(volume.Snapshots, a, b, c)
	f.addPod("db", "Running", "a", "b", "c")
	stop := f.start()
	testenv.Eventually(t, func() error {
		if s := f.Describe(c.ID, volume.Snapshots); s == nil || s.Running || time.Since(s.Last) > time.Hour {
			return fmt.Errorf("it has %+v", s)
		}
		return nil
	})
	stop()
	f.runNow(trackKey{b.ID, volume.Snapshots}) // as one that was started beside the first, and was slow
	points := f.points(volume.Snapshots, "")
	if len(points) != 3 || !points[0].Time.Equal(points[2].Time) || len(points[0].Group) != 3 {
		t.Fatalf("it made %+v", points)
	}
	m := f.metrics()
	if m["b:localpath_snapshot_last_success_timestamp_seconds"] != float64(points[0].Time.Unix()) || len(m) != 3*6 ||
		m["b:localpath_snapshot_late"]+m["b:localpath_snapshot_failing"] != 0 {
		t.Errorf("the metrics are %v", m)
	}
	clear(f.tracks) // a restart
	if due, _ := f.poll(time.Now()); len(due) > 0 {
		t.Errorf("due are %v", due)
	}
	f.wantEvents()
}

func TestAFailingGroupWaitsTogetherAndRaisesFewEvents(t *testing.T) {
	f := newFixture(t, "here", "", settings{"backup": "1h"})
	a, b := f.add("a", nil), f.add("b", nil)
	f.overdue(volume.Backups, a, b)
	f.addPod("db", "Running", "a", "b")
	f.poll(time.Now())
	f.runNow(trackKey{a.ID, volume.Backups})
	f.wantEvents("a:BackupFailed", "b:BackupFailed")
	due, warnings := f.poll(time.Now().Add(firstRetry - time.Second))
	if m := f.metrics(); len(due) > 0 || len(warnings) != 2 || m["b:localpath_backup_late"] != 1 ||
		m["b:localpath_backup_failing"] != 1 {
		t.Errorf("due are %v, with %v and %v", due, warnings, m)
	}
	if due, _ := f.poll(time.Now().Add(firstRetry)); len(due) != 2 {
		t.Errorf("later %v are due", due)
	}
	m, err := f.resolve(t.Context(), a.ID, volume.Backups)
	testenv.Must(t, err)
	for i := range 50 {
		(&run{Service: f.Service, keeping: volume.Backups}).noteFailure(t.Context(), a.ID, m.claim, fmt.Errorf("%d", i))
	}
	f.wantEvents(append(slices.Repeat([]string{"a:BackupFailed"}, maxTexts), "b:BackupFailed")...)
}

func TestAScheduleThatWasJustTurnedOffMakesNoRun(t *testing.T) {
	f := newFixture(t, "here", "", settings{"snapshot": "1h"})
	v := f.add("data", nil)
	f.overdue(volume.Snapshots, v)
	f.poll(time.Now())
	f.annotate(v, settings{"snapshot": "never"})
	if f.runNow(trackKey{v.ID, volume.Snapshots}); len(f.points(volume.Snapshots, "data")) > 0 {
		t.Error("it made one")
	}
}

func TestARunThatKillsTheDriverIsNotRepeatedAtEachStart(t *testing.T) {
	t.Parallel()
	f := newFixture(t, "here", newFolder(t), daily)
	once, often := f.add("once", nil), f.add("often", nil)
	last := time.Now().Add(-72 * time.Hour).Round(0)
	testenv.Must(t, f.Engine.NoteRun(once.ID, volume.Backups, volume.Run{Time: last, Unfinished: 1}))
	testenv.Must(t, f.Engine.NoteRun(often.ID, volume.Backups, volume.Run{Time: last, Unfinished: 3}))
	if due, _ := f.poll(time.Now()); len(due) != 1 || due[0].id != once.ID {
		t.Errorf("due are %v, want only the one that a power cut may have ended", due)
	}
	if got := f.Describe(often.ID, volume.Backups); !got.Late || !strings.Contains(got.Problem, "has died") {
		t.Errorf("it is described as %+v", got)
	}

	var during atomic.Int64
	f.onRequest.Store(new(func(*http.Request) {
		v, _ := f.Engine.Get(often.ID)
		during.Store(max(during.Load(), int64(v.History.Backups.Unfinished)))
	}))
	f.backUp(often)
	if v, _ := f.Engine.Get(often.ID); during.Load() != 4 || v.History.Backups.Unfinished != 0 {
		t.Errorf("the count was %d during the run, and is %+v after it", during.Load(), v.History.Backups)
	}
}
