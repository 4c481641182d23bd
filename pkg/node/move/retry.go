package move

import (
	"errors"
	"slices"
	"strings"
	"time"
	"unicode"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	// Even room, or a name that is taken, may be freed in a moment: by the end of the move before this one.
	lastingAfter = 15 * time.Second
	// So many failures in a row, with the peer and the disk within reach, are lasting whatever their kind.
	maxFailures     = 20
	maxTroubleRunes = 500
)

var lastingKinds = []error{
	volume.ErrInvalid, volume.ErrNotFound, volume.ErrExists, volume.ErrNoSpace, volume.ErrOutOfRange,
}

// tries paces the retries of one piece of work, and reports its trouble.
type tries struct {
	pause   time.Duration
	logged  string
	row     int
	hopeful time.Time // when a row of failures of the lasting kinds began
}

// failed gives the time until the next try.
func (t *tries) failed(err error, what string, edit func(func(*movestore.Report))) time.Duration {
	t.pause = min(max(2*t.pause, firstRetry), slowestRetry)
	if errors.Is(err, volume.ErrBusy) && t.pause < slowestRetry {
		return t.pause
	}
	if err.Error() != t.logged {
		t.logged = err.Error()
		klog.ErrorS(err, "Will try again", "move", what)
	}
	if !slices.ContainsFunc(lastingKinds, func(kind error) bool { return errors.Is(err, kind) }) {
		t.hopeful = time.Time{}
	} else if t.hopeful.IsZero() {
		t.hopeful = time.Now()
	}
	if t.row++; errors.Is(err, volume.ErrOffline) || errors.Is(err, volume.ErrBusy) {
		t.row = 0
	}
	edit(func(r *movestore.Report) {
		r.Trouble = printable(err.Error())
		r.Lasting = t.row >= maxFailures || !t.hopeful.IsZero() && time.Since(t.hopeful) > lastingAfter
	})
	return t.pause
}

// printable makes a message short, and safe to print although it may hold the name of a file.
func printable(message string) string {
	text := []rune(message)
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return '?'
	}, string(text[:min(len(text), maxTroubleRunes)]))
}

func untroubled(r *movestore.Report) { r.Trouble, r.Lasting = "", false }
