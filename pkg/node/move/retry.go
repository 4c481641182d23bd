package move

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"
	"unicode"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	slowestRetry = 3 * time.Second
	// Even room, or a name that is taken, may be freed in a moment: by the end of the move before this one.
	permanentAfter = 15 * time.Second
	// So many failures in a row, with the peer and the disk within reach, are permanent whatever their kind.
	maxFailures   = 20
	maxErrorRunes = 500
)

var permanentKinds = []error{
	volume.ErrInvalid, volume.ErrNotFound, volume.ErrExists, volume.ErrNoSpace, volume.ErrOutOfRange,
}

// doubling gives delays from first up to last.
func doubling(first, last time.Duration) wait.DelayFunc {
	return wait.Backoff{Duration: first, Factor: 2, Cap: last, Steps: math.MaxInt}.DelayFunc()
}

// retries times the retries of one piece of work, and reports its failures. It is ready to use when zero.
type retries struct {
	nextDelay      wait.DelayFunc
	logged         string
	failures       int
	permanentSince time.Time // when a row of failures of the permanentKinds began
}

// failed gives the time until the next try. report may be nil.
func (t *retries) failed(err error, what string, report func(func(*v1alpha1.MoveReport))) time.Duration {
	if t.nextDelay == nil {
		t.nextDelay = doubling(100*time.Millisecond, slowestRetry)
	}
	delay := t.nextDelay()
	if errors.Is(err, volume.ErrBusy) && delay < slowestRetry {
		return delay
	}
	if err.Error() != t.logged {
		t.logged = err.Error()
		klog.ErrorS(err, "Will try again", "move", what)
	}
	if !slices.ContainsFunc(permanentKinds, func(kind error) bool { return errors.Is(err, kind) }) {
		t.permanentSince = time.Time{}
	} else if t.permanentSince.IsZero() {
		t.permanentSince = time.Now()
	}
	t.failures++
	if errors.Is(err, volume.ErrOffline) || errors.Is(err, volume.ErrBusy) {
		t.failures = 0
	}
	permanent := t.failures >= maxFailures ||
		!t.permanentSince.IsZero() && time.Since(t.permanentSince) > permanentAfter
	if report != nil {
		report(func(r *v1alpha1.MoveReport) { r.Error, r.Permanent = printable(err.Error()), permanent })
	}
	return delay
}

// printable makes a message short, and safe to print although it may hold the name of a file.
func printable(message string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return '?'
	}, fmt.Sprintf("%.*s", maxErrorRunes, message))
}

func clearError(r *v1alpha1.MoveReport) { r.Error, r.Permanent = "", false }
