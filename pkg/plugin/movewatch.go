package plugin

import (
	"context"
	"fmt"
	"io"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/placement"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/moveplan"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	movePoll     = 250 * time.Millisecond
	pollTimeout  = 15 * time.Second
	minShownWait = time.Second // a move has many brief waits
	rateWindow   = 10 * time.Second
	logEvery     = 10 * time.Second // with no terminal
)

// watch shows a move until it has ended. It outlasts an API server that is away for a while.
func (r *moveRun) watch(ctx context.Context, step *placement.Step) error {
	m := moveMeter{out: r.errOut, terminal: isTerminal(r.errOut)}
	defer m.clear()
	m.tell(fmt.Sprintf("Following %s: %s", step.Move, volumesOf(step)))
	return wait.PollUntilContextCancel(ctx, movePoll, true, func(ctx context.Context) (bool, error) {
		call, stop := context.WithTimeout(ctx, pollTimeout)
		defer stop()
		status, err := r.moves.Get(call, step.Move)
		switch {
		case ctx.Err() != nil:
			return false, ctx.Err()
		case apierrors.IsNotFound(err): // another command saw it end first
			return true, moveplan.ReadOutcome(ctx, r.cluster, step)
		case apierrors.IsForbidden(err) || apierrors.IsUnauthorized(err):
			return false, err
		case err != nil:
			m.tell("  waiting for the API server: " + err.Error())
			return false, nil
		}
		step.Follow(status)
		r.remember(step, status)
		if !status.Ended() {
			m.show(status, time.Now())
		}
		return status.Ended(), nil
	})
}

// moveMeter writes a line for each thing that a move does. The line of a copy is redrawn on a terminal, and repeated
// now and then elsewhere.
type moveMeter struct {
	out      io.Writer
	terminal bool

	last    string // the last lasting line
	pending string // what the move is doing, which may soon pass
	since   time.Time
	logged  time.Time
	width   int // of the line that is being redrawn
	samples []sample
}

type sample struct {
	at    time.Time
	bytes int64
}

func (m *moveMeter) show(s movestore.Summary, now time.Time) {
	flowing := s.Phase == v1alpha1.MoveCopying || s.Phase == v1alpha1.MovePromoting && s.Total > 0
	if !flowing || s.Waiting != "" {
		m.samples = nil
		if line := "  " + s.Doing(); line != m.pending {
			m.pending, m.since = line, now
		} else if now.Sub(m.since) >= minShownWait {
			m.tell(line)
		}
		return
	}
	m.pending = ""
	if s.Total == 0 {
		return
	}
	rate := m.rate(sample{now, s.Bytes})
	line := fmt.Sprintf("  copying %s of %s", volume.FormatBytes(s.Bytes), volume.FormatBytes(max(s.Total, s.Bytes)))
	if rate > 0 {
		line += fmt.Sprintf(", %s/s", volume.FormatBytes(rate))
	}
	if rate > 0 && s.Total > s.Bytes {
		line += fmt.Sprintf(", %v left", time.Duration(min((s.Total-s.Bytes)/rate+1, 1<<30))*time.Second)
	}
	m.last = ""
	switch {
	case m.terminal:
		line += " " + bar(s.Bytes, max(s.Total, s.Bytes))
		m.width = max(m.width, len(line))
		fmt.Fprintf(m.out, "\r%-*s", m.width, line)
	case now.Sub(m.logged) >= logEvery:
		m.logged = now
		fmt.Fprintln(m.out, line)
	}
}

// rate is over the last few seconds, between moments at which the count changed. It is 0 until it is known.
func (m *moveMeter) rate(now sample) int64 {
	n := len(m.samples)
	switch {
	case n == 0 || now.bytes < m.samples[n-1].bytes: // a copy that resumes counts anew
		m.samples = []sample{now}
	case now.bytes > m.samples[n-1].bytes || now.at.Sub(m.samples[n-1].at) > rateWindow:
		m.samples = append(m.samples, now)
	}
	for len(m.samples) > 2 && now.at.Sub(m.samples[0].at) > rateWindow {
		m.samples = m.samples[1:]
	}
	first, last := m.samples[0], m.samples[len(m.samples)-1]
	if span := last.at.Sub(first.at); span >= 2*time.Second {
		return int64(float64(last.bytes-first.bytes) / span.Seconds())
	}
	return 0
}

func (m *moveMeter) tell(line string) {
	if line != m.last {
		m.clear()
		m.last = line
		fmt.Fprintln(m.out, plain(line))
	}
}

func (m *moveMeter) clear() {
	if m.width > 0 {
		fmt.Fprintf(m.out, "\r%*s\r", m.width, "")
		m.width = 0
	}
}
