package engine

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

func TestAFailureThatPausedItsSourceIsNotRepeatedAtOnce(t *testing.T) {
	set, restless := &jobSet{ctx: t.Context(), byKey: map[string]*job{}}, volume.ErrRefused.Errorf("it keeps changing")
	for name, try := range map[string]func(work func(*job) error) error{
		"here": func(work func(*job) error) error {
			_, err := set.await(t.Context(), "copy", "source", func(_ context.Context, j *job) (Volume, error) {
				return Volume{}, work(j)
			})
			return err
		},
		"for another node": func(work func(*job) error) error { return set.paced("source", work) },
	} {
		tries := 0
		for _, paused := range []time.Duration{0, time.Minute, time.Minute} {
			if err := try(func(j *job) error {
				tries++
				j.paused.Store(int64(paused))
				return restless
			}); !errors.Is(err, restless) {
				t.Errorf("%s: the error is %v", name, err)
			}
		}
		if tries != 2 {
			t.Errorf("%s: it was tried %d times", name, tries)
		}
	}
	set.wait()
}
