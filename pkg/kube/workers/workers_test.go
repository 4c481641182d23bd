package workers

import (
	"context"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

type scripted struct {
	step func() time.Duration
	stop func()
}

func (s scripted) Step(context.Context) time.Duration { return s.step() }
func (s scripted) Stop()                              { s.stop() }

func TestEachKeyHasOneWorkerAndHoldsUpNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var mu sync.Mutex
		var log []string
		note := func(text string) {
			mu.Lock()
			defer mu.Unlock()
			log = append(log, text)
		}
		want := func(wanted ...string) {
			t.Helper()
			synctest.Wait()
			mu.Lock()
			defer mu.Unlock()
			if !slices.Equal(log, wanted) {
				t.Errorf("got %q, want %q", log, wanted)
			}
			log = nil
		}
		delays := map[string]chan time.Duration{"a": make(chan time.Duration), "b": make(chan time.Duration)}
		pool := New(func(key string) Worker {
			note("new " + key)
			return scripted{func() time.Duration {
				note("step " + key)
				return <-delays[key]
			}, func() { note("stop " + key) }}
		})
		ctx, cancel := context.WithCancel(t.Context())
		go pool.Run(ctx)

		pool.Ensure("a")
		want("new a", "step a")
		pool.Wake("b")
		pool.Wake("a")
		want("new b", "step b")
		delays["a"] <- Done // the wake came during that step, and must not be lost
		want("stop a", "new a", "step a")
		delays["a"] <- Done
		delays["b"] <- time.Hour
		want("stop a")
		pool.Ensure("b")
		want()
		time.Sleep(time.Hour)
		want("step b")
		delays["b"] <- time.Hour
		cancel()
		want("stop b")
	})
}
