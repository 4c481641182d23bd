package harness

import (
	"fmt"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

const (
	// patience outlasts the kubelet's longest back-off between mounts, on a busy machine.
	patience     = 4 * time.Minute
	pollInterval = 200 * time.Millisecond
)

var slow atomic.Bool

// Slowly gives the waits and commands of a test that runs alone the time that a guest needs.
func (s *Scenario) Slowly(wait func()) {
	slow.Store(true)
	defer slow.Store(false)
	wait()
}

// waitLimit is how long one wait or command may take.
func waitLimit() time.Duration {
	if slow.Load() {
		return 4 * patience
	}
	return patience
}

// poll calls check until it returns nil. On giving up it reports what check last said.
func poll(what string, check func() error) error {
	limit := waitLimit()
	deadline := time.Now().Add(limit)
	for {
		err := check()
		if err == nil {
			return nil
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("waited %v for %s: %w", limit, what, err)
		}
		time.Sleep(pollInterval)
	}
}

// Gone turns the result of a Get into a check that passes once the object does not exist.
func Gone[T any](_ T, err error) error {
	switch {
	case apierrors.IsNotFound(err):
		return nil
	case err == nil:
		return fmt.Errorf("the %T still exists", *new(T))
	default:
		return err
	}
}

// Eventually waits until check returns nil, and fails the test with its last error if it never does.
func (s *Scenario) Eventually(what string, check func() error) {
	s.t.Helper()
	s.Must(poll(what, check))
}
