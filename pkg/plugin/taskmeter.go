package plugin

import (
	"fmt"
	"sync/atomic"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// watchTask shows the progress of a node's task: on a terminal as a bar, and otherwise as a line for each stage and
// now and then. Print nothing until after done.
func (a *app) watchTask(doing string) (report func(nodeapi.Progress) error, done func()) {
	if isTerminal(a.errOut) {
		var latest atomic.Pointer[nodeapi.Progress]
		latest.Store(&nodeapi.Progress{Stage: "waiting for the node"})
		done = a.status(func(taken time.Duration) string {
			p := *latest.Load()
			return fmt.Sprintf("%s: %s, %v %s", doing, describeStage(p), taken.Round(time.Second),
				bar(p.Bytes, fullTotal(p)))
		})
		return func(p nodeapi.Progress) error {
			latest.Store(&p)
			return nil
		}, done
	}
	var last nodeapi.Progress
	var logged time.Time
	return func(p nodeapi.Progress) error {
		if p.Stage != last.Stage || p.Bytes != last.Bytes && time.Since(logged) >= logEvery {
			last, logged = p, time.Now()
			a.note("%s: %s", doing, describeStage(p))
		}
		return nil
	}, func() {}
}

// fullTotal is 0 if there is no estimate, and otherwise never less than what is done.
func fullTotal(p nodeapi.Progress) int64 {
	if p.Total <= 0 || p.Stage == nodeapi.Waiting {
		return 0
	}
	return max(p.Total, p.Bytes)
}

func describeStage(p nodeapi.Progress) string {
	switch {
	case p.Stage == nodeapi.Queued:
		return "queued behind other work of the node"
	case p.Stage == nodeapi.Waiting:
		return "waiting for the pods to stop"
	case p.Total > 0:
		return fmt.Sprintf("%s %s of %s", p.Stage, volume.FormatBytes(p.Bytes), volume.FormatBytes(fullTotal(p)))
	case p.Bytes > 0:
		return p.Stage + " " + volume.FormatBytes(p.Bytes)
	}
	return p.Stage
}

func (a *app) warn(warnings []string) {
	for _, warning := range warnings {
		a.note("warning: %s", warning)
	}
}
