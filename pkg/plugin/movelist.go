package plugin

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/placement"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

func (r *moveRun) list(ctx context.Context) error {
	all, err := r.moves.List(ctx)
	if err != nil {
		return err
	}
	var steps []*placement.Step
	var rows [][]string
	for _, status := range all {
		step, limit := placement.Of(status), ""
		if status.BytesPerSecond > 0 {
			limit = volume.FormatBytes(status.BytesPerSecond) + "/s"
		}
		steps = append(steps, step)
		rows = append(rows, []string{
			status.Name, volumesOf(step), status.From, status.To, bar(status.Bytes, status.Total), limit,
			age(status.Began), status.Doing(),
		})
	}
	return r.report(steps, nil, func() {
		if len(rows) == 0 {
			r.note("No moves.")
		} else {
			r.table([]string{"NAME", "CLAIMS", "FROM", "TO", "COPIED", "+LIMIT", "AGE", "STATUS"}, rows)
		}
	})
}

// toCancel finds the moves under way that the command names.
func (r *moveRun) toCancel(ctx context.Context) (steps []*placement.Step, err error) {
	all, err := r.moves.List(ctx)
	if err != nil {
		return nil, err
	}
	all = slices.DeleteFunc(all, func(m movestore.Summary) bool { return m.Ended() })
	is := func(m movestore.Summary, name volume.Claim) bool {
		return m.Name == name.Name || slices.Contains(m.Claims, name)
	}
	for _, name := range r.request.Claims {
		if !slices.ContainsFunc(all, func(m movestore.Summary) bool { return is(m, name) }) {
			return nil, fmt.Errorf("%q is neither a move under way nor a claim of namespace %s that is in one: "+
				"see `kubectl localpath move --list`", name.Name, name.Namespace)
		}
	}
	for _, m := range all {
		if m.From == r.request.From ||
			slices.ContainsFunc(r.request.Claims, func(name volume.Claim) bool { return is(m, name) }) {
			steps = append(steps, placement.Of(m))
		}
	}
	if len(steps) == 0 {
		return nil, fmt.Errorf("nothing is moving from node %s: see `kubectl localpath move --list`", r.request.From)
	}
	return steps, nil
}

// cancel leaves the ended journals, from which a command that follows those moves learns what became of them.
func (r *moveRun) cancel(ctx context.Context) error {
	steps, err := r.toCancel(ctx)
	if err != nil {
		return err
	}
	for _, step := range steps {
		r.note("Will cancel %s, so that %s stays on %s.", step.Move, volumesOf(step), step.From)
	}
	turnBack := r.moves.Cancel
	if r.request.Force {
		turnBack = r.moves.Revert
		r.note("What a pod has written on a destination that has failed will only be in that node's trash.")
	}
	goOn, err := r.confirm(ctx, "Go on?")
	if err != nil {
		return err
	}
	var cancelled []*placement.Step
	for i := 0; goOn && i < len(steps); i++ {
		if refusal := turnBack(ctx, steps[i].Move); refusal != nil {
			err = errors.Join(err, fmt.Errorf("%s: %w", steps[i].Move, refusal))
		} else {
			cancelled = append(cancelled, steps[i])
		}
	}
	for _, step := range cancelled {
		if failure := r.follow(ctx, step); failure != nil {
			r.note("The move is turned back without this command.")
			return errors.Join(err, failure)
		}
		if step.State == placement.Moved {
			err = errors.Join(err,
				fmt.Errorf("%s was not turned back, since node %s had the volume in service: "+
					"move the claim back, or see `kubectl localpath trash list`", step.Move, step.To))
		}
	}
	return errors.Join(err, r.report(steps, nil, func() {}))
}
