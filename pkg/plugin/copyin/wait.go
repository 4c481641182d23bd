package copyin

import (
	"context"
	"errors"
	"fmt"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

// finalError is one that waiting does not mend.
type finalError struct{ error }

func (f finalError) Unwrap() error { return f.error }

func finalf(format string, args ...any) error { return finalError{fmt.Errorf(format, args...)} }

// await repeats a step until it succeeds. So a step reads what it changes, and its error says what it waits for.
func await(ctx context.Context, patience time.Duration, step func(context.Context) error) error {
	for start := time.Now(); ; {
		attempt, cancel := context.WithTimeout(ctx, max(patience, nodeTimeout))
		err := step(attempt)
		cancel()
		taken := time.Since(start)
		switch {
		case err == nil:
			return nil
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case errors.As(err, new(finalError)) || apierrors.IsForbidden(err) || apierrors.IsInvalid(err):
			return err
		case taken > patience:
			return fmt.Errorf("gave up after %v: %w", patience, err)
		}
		select {
		case <-ctx.Done():
		case <-time.After(max(pollInterval, min(taken/20, time.Second))):
		}
	}
}

// awaitEach takes every volume through one step before it takes any through the next.
func (r *run) awaitEach(
	ctx context.Context, patience time.Duration, steps ...func(context.Context, *entry) error,
) error {
	for _, step := range steps {
		for _, e := range r.Entries {
			if err := await(ctx, patience, func(ctx context.Context) error { return step(ctx, e) }); err != nil {
				return err
			}
		}
	}
	return nil
}
