package plugin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/placement"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/moveplan"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	reasonsShown   = 12
	replicaPoll    = time.Second
	replicaTimeout = 10 * time.Minute
)

// moveRun is one run of the move command.
type moveRun struct {
	*app
	request placement.Request
	rate    rateFlag
	moves   movestore.Store
	seen    map[*placement.Step]movestore.Summary // how each step's move last was
}

func (r *moveRun) remember(step *placement.Step, status movestore.Summary) {
	if r.seen == nil {
		r.seen = map[*placement.Step]movestore.Summary{}
	}
	r.seen[step] = status
}

func anyStep(steps []*placement.Step, state placement.State) bool {
	return slices.ContainsFunc(steps, func(step *placement.Step) bool { return step.State == state })
}

func (r *moveRun) move(ctx context.Context) error {
	plan, err := asking(r.app, func() (*placement.Plan, error) { return moveplan.Make(ctx, r.cluster, r.request) })
	if err != nil {
		return err
	}
	steps := plan.Steps
	for _, step := range steps {
		r.noteStep(step)
	}
	for _, note := range plan.Notes {
		r.note("%s", note)
	}
	goOn := !r.dryRun
	switch {
	case len(steps) == 0:
		r.note("Node %s has no volume to move.", r.request.From)
	case r.request.From == "" && anyStep(steps, placement.Refused):
		goOn, err = false, errors.New("nothing was changed")
	case anyStep(steps, placement.Planned):
		if goOn, err = r.confirm(ctx, "Go on?"); err != nil {
			return err
		}
	}
	if goOn {
		err = r.carryOut(ctx, steps)
	}
	var left []string
	for _, step := range steps {
		if step.State == placement.Refused || step.State == placement.Undone ||
			goOn && step.State == placement.Planned {
			left = append(left, volumesOf(step))
		}
	}
	if err == nil && len(left) > 0 {
		err = fmt.Errorf("left on the old node: %s", strings.Join(left, ", "))
	}
	return errors.Join(err, r.report(steps, plan.Notes, func() {}))
}

func (r *moveRun) report(steps []*placement.Step, notes []string, text func()) error {
	items := []moveItem{}
	for _, step := range steps {
		items = append(items, moveItem{step, failoverOf(r.seen[step])})
	}
	return r.print(moveReport{items, notes, r.dryRun}, text)
}

// carryOut takes one step at a time, so that at most one group of pods is down.
func (r *moveRun) carryOut(ctx context.Context, steps []*placement.Step) error {
	for i, step := range steps {
		var err error
		justPlanned := r.yes && i == 0
		if step.State == placement.Planned && (len(steps) > 1 || r.request.From != "") {
			var waited bool
			waited, err = r.awaitReplicas(ctx, steps[i:])
			justPlanned = justPlanned && !waited
		}
		if err == nil {
			err = r.take(ctx, step, justPlanned)
		}
		if err != nil && step.State == placement.Moving {
			r.note("The move of %s goes on without this command. To turn it back: kubectl localpath move --cancel %s",
				volumesOf(step), step.Move)
		}
		// Whoever cancels one move does not want the next.
		cancelled := step.State == placement.Undone && slices.Contains(step.Reasons, movestore.Cancelled)
		if err != nil || cancelled {
			for _, rest := range steps[i:] {
				if rest.State == placement.Planned {
					r.note("The move of %s has not begun.", volumesOf(rest))
				}
			}
			return err
		}
	}
	// Only now, so that a command which is cut off and run again finds the moves that it had finished.
	for _, step := range steps {
		if step.State == placement.Moved {
			_ = r.moves.DeleteEnded(ctx, step.Move) // otherwise the controller does
		}
	}
	return nil
}

// awaitReplicas delays the first step while it would stop one replica too many, and refuses it after replicaTimeout.
func (r *moveRun) awaitReplicas(ctx context.Context, left []*placement.Step) (waited bool, err error) {
	step, told := left[0], ""
	start := time.Now()
	err = wait.PollUntilContextCancel(ctx, replicaPoll, true, func(ctx context.Context) (bool, error) {
		what, err := moveplan.Unready(ctx, r.cluster, left)
		switch {
		case err != nil || what == "":
			return true, err
		case time.Since(start) > replicaTimeout:
			step.State, step.Reasons = placement.Refused, []string{fmt.Sprintf("it waited %.0f minutes for %s: "+
				"mend that, or name this claim alone to move it all the same", replicaTimeout.Minutes(), what)}
			r.noteStep(step)
			return true, nil
		case what != told:
			told = what
			r.note("Waiting for %s, before %s moves.", what, volumesOf(step))
		}
		return false, nil
	})
	return told != "", err
}

func (r *moveRun) take(ctx context.Context, step *placement.Step, justPlanned bool) error {
	if step.State == placement.Planned && !justPlanned {
		if err := moveplan.Recheck(ctx, r.cluster, step); err != nil {
			return err
		}
		if step.State != placement.Planned {
			r.noteStep(step)
		}
	}
	switch {
	case step.State == placement.Planned:
		// An interrupt must not leave it unknown whether the move began.
		begin, stop := context.WithTimeout(context.WithoutCancel(ctx), time.Minute)
		defer stop()
		name, err := r.moves.Begin(begin, step.Spec(r.rate.bytes))
		if err != nil {
			return err
		}
		step.State, step.Move = placement.Moving, name
	case step.State == placement.Moving && r.rate.given:
		if err := r.moves.SetRate(ctx, step.Move, r.rate.bytes); err != nil {
			return err
		}
	}
	return r.follow(ctx, step)
}

// follow waits until a step's move has ended, and says how.
func (r *moveRun) follow(ctx context.Context, step *placement.Step) error {
	told := len(step.Warnings)
	if step.State == placement.Moving {
		if err := r.watch(ctx, step); err != nil {
			return err
		}
	}
	say := r.say
	if r.structured() {
		say = r.note
	}
	switch status := r.seen[step]; {
	case step.State == placement.Moved && status.Failover != "":
		say("Failed over %s to %s.", volumesOf(step), step.To)
		if loss := describeLoss(status, true); loss != "" && status.Ended() {
			say("%s", loss)
		}
	case step.State == placement.Undone && status.Failover != "":
		say("Did not fail over %s from %s: %s.", volumesOf(step), step.From, reasonsOf(step))
	case step.State == placement.Moved && step.DowntimeSeconds > 0:
		say("Moved %s to %s, with %.1fs of downtime.", volumesOf(step), step.To, step.DowntimeSeconds)
	case step.State == placement.Moved:
		say("Moved %s to %s.", volumesOf(step), step.To)
	case step.State == placement.Undone:
		say("Did not move %s from %s: %s.", volumesOf(step), step.From, reasonsOf(step))
	}
	for _, warning := range step.Warnings[told:] {
		r.note("  warning: %s", warning)
	}
	return nil
}

func (r *moveRun) noteStep(step *placement.Step) {
	switch step.State {
	case placement.Planned:
		stops := ""
		if len(step.Pods) > 0 {
			stops = ", and evict pod " + strings.Join(step.Pods, " and pod ")
		}
		r.note("Will move %s from %s to %s%s.", withUse(step), step.From, step.To, stops)
	case placement.Refused:
		r.note("Cannot move %s from %s:", volumesOf(step), step.From)
		for i, reason := range step.Reasons {
			if i == reasonsShown {
				r.note("  and %d more, which -o yaml shows", len(step.Reasons)-i)
				break
			}
			r.note("  %s", reason)
		}
	case placement.Unchanged:
		r.note("Already on %s: %s.", step.To, volumesOf(step))
	case placement.Moving:
		r.note("Already moving %s from %s to %s, as %s.", volumesOf(step), step.From, step.To, step.Move)
	default:
		r.note("An earlier command began %s, which has ended.", step.Move)
	}
	for _, warning := range step.Warnings {
		r.note("  warning: %s", warning)
	}
}

func reasonsOf(step *placement.Step) string {
	return strings.TrimSuffix(strings.Join(step.Reasons, "; "), ".")
}

func volumesOf(step *placement.Step) string {
	var names []string
	for _, v := range step.Volumes {
		names = append(names, v.String())
	}
	return strings.Join(names, ", ")
}

func withUse(step *placement.Step) string {
	var names []string
	for _, v := range step.Volumes {
		name := v.String()
		if v.Used != nil {
			name += " (" + volume.FormatBytes(*v.Used) + ")"
		}
		names = append(names, name)
	}
	return strings.Join(names, ", ")
}
