package task

import (
	"errors"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func TestAnItemRunsWhenItIsDueAndAgainUntilItSucceeds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q, start := NewQueue[string](), time.Now()
		var runs []time.Duration
		q.Add(&Item[string]{Due: start.Add(time.Hour), Revocable: true, Run: func() error {
			runs = append(runs, time.Since(start)-time.Hour)
			if len(runs) < 4 {
				return errors.New("not yet")
			}
			return nil
		}})
		q.Start(t.Context(), &sync.WaitGroup{})
		time.Sleep(time.Hour + time.Millisecond)
		if q.Withdraw(func(string) bool { return true }) != nil {
			t.Error("an item that has begun was withdrawn")
		}
		time.Sleep(time.Hour)
		for range q.All {
			t.Error("it is still queued")
		}
		if want := []time.Duration{0, time.Second, 3 * time.Second, 7 * time.Second}; !slices.Equal(runs, want) {
			t.Errorf("it ran at %v, want %v", runs, want)
		}
	})
}

func TestOnlyARevocableItemIsWithdrawnAndThenNeverRuns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q, ran := NewQueue[string](), make(chan string, 2)
		q.Start(t.Context(), &sync.WaitGroup{})
		for name, revocable := range map[string]bool{"revocable": true, "final": false} {
			run := func() error { ran <- name; return nil }
			q.Add(&Item[string]{Value: name, Due: time.Now().Add(time.Hour), Revocable: revocable, Run: run})
			if item := q.Withdraw(func(value string) bool { return value == name }); (item != nil) != revocable {
				t.Errorf("withdrawing the %s item gave %v", name, item)
			}
		}
		time.Sleep(2 * time.Hour)
		if len(ran) != 1 || <-ran != "final" {
			t.Error("the wrong items ran")
		}
	})
}

func TestPacedWorkKeepsToItsShare(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var p Pacer
		p.Resume(0.01)
		start := time.Now()
		for range 100 {
			time.Sleep(100 * time.Millisecond)
			testenv.Must(t, p.Pace(t.Context()))
		}
		if took, want := time.Since(start), 1000*time.Second; took < want-2*burst || took > want {
			t.Errorf("10 s of work took %v, want about %v", took, want)
		}
	})
}
