package task

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

func TestAFailureThatPausedItsSourceIsNotRepeatedAtOnce(t *testing.T) {
	set, changing := NewJobs[int](t.Context()), volume.ErrRefused.Errorf("it keeps changing")
	for name, try := range map[string]func(work func(*Progress) error) error{
		"here": func(work func(*Progress) error) error {
			_, err := set.Await(t.Context(), "copy", "source", func(_ context.Context, j *Progress) (int, error) {
				return 0, work(j)
			})
			return err
		},
		"for another node": func(work func(*Progress) error) error { return set.RunForPeer("source", work) },
	} {
		tries := 0
		for _, paused := range []time.Duration{0, time.Minute, time.Minute} {
			if err := try(func(j *Progress) error {
				tries++
				j.Paused.Store(int64(paused))
				return changing
			}); !errors.Is(err, changing) {
				t.Errorf("%s: the error is %v", name, err)
			}
		}
		if tries != 2 {
			t.Errorf("%s: it was tried %d times", name, tries)
		}
	}
	set.Wait()
}

func TestAFailureThatNoCallWaitedForIsReportedOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		jobs, failure, tries := NewJobs[int](t.Context()), errors.New("it failed"), 0
		await := func(timeout time.Duration) (int, error) {
			ctx, cancel := context.WithTimeout(t.Context(), timeout)
			defer cancel()
			return jobs.Await(ctx, "copy", "source", func(context.Context, *Progress) (int, error) {
				time.Sleep(time.Minute)
				tries++
				if tries == 1 {
					return 0, failure
				}
				return tries, nil
			})
		}
		for range 2 {
			if _, err := await(time.Second); !errors.Is(err, volume.ErrBusy) {
				t.Fatalf("while it runs: %v", err)
			}
		}
		time.Sleep(2 * time.Minute)
		if _, err := await(time.Hour); !errors.Is(err, failure) {
			t.Fatalf("after it has failed: %v", err)
		}
		if result, err := await(time.Hour); result != 2 || err != nil {
			t.Fatalf("the retry gave %d, %v", result, err)
		}
	})
}
