package nodeexec

import (
	"context"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
)

const parallelCalls = 64

// Runner is what a Client does, for those who need no more of it.
type Runner interface {
	Run(ctx context.Context, node string, stdin, answer any, args ...string) error
}

// Driver is a Runner that also knows the driver's pods.
type Driver interface {
	Runner
	Drivers(ctx context.Context) (map[string]*corev1.Pod, error)
}

// Answer is what one node said, or why it said nothing.
type Answer[T any] struct {
	Node  string
	Value T
	Err   error
}

// Ask runs a subcommand on all these nodes at once, gives each so long to answer, and keeps their order.
func Ask[T any](
	ctx context.Context, runner Runner, names []string, patience time.Duration, args ...string,
) []Answer[T] {
	answers := make([]Answer[T], len(names))
	var calls errgroup.Group
	calls.SetLimit(parallelCalls)
	for i, node := range names {
		calls.Go(func() error {
			ctx, cancel := context.WithTimeoutCause(ctx, patience, fmt.Errorf("no answer within %v", patience))
			defer cancel()
			answers[i].Node = node
			answers[i].Err = runner.Run(ctx, node, nil, &answers[i].Value, args...)
			return nil
		})
	}
	_ = calls.Wait() // each failure is in its answer
	return answers
}
