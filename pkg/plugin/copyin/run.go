package copyin

import (
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
)

// run is a Step that is being carried out.
type run struct {
	*Request
	record
	journal *journal
	report  func(Progress)

	seen      map[string]*corev1.Pod // each pod that has had one of the claims on a node, by UID
	paths     map[string]string      // of the new volumes, by the name of their claim
	wasReady  bool                   // one of those
	stoppedAt time.Time
}

// laterError is a failure after which the copy is worth keeping for the next try.
type laterError struct{ error }

// Apply carries out a Planned step, and gives it its outcome. When ctx ends before the commit, the app gets its old
// volume back, and the copy so far stays for the same command to go on with. After the commit it finishes the switch.
func (r *Request) Apply(ctx context.Context, step *Step, report func(Progress)) error {
	var err error
	if step.Action == Release {
		err = r.release(ctx, step, report)
	} else {
		work := &run{
			Request: r, record: step.record, report: report, seen: map[string]*corev1.Pod{}, paths: map[string]string{},
		}
		if err = work.underJournal(ctx, step); err == nil && step.Action != Cancel {
			err = work.awaitApp(ctx, step)
		}
	}
	if step.State = Done; err != nil {
		step.State, step.Reason = Failed, err.Error()
	}
	return err
}

func (r *run) doing(format string, args ...any) {
	r.report(Progress{Doing: fmt.Sprintf(format, args...)})
}

func (r *run) underJournal(ctx context.Context, step *Step) (err error) {
	r.journal = newJournal(r.configMaps(), r.name())
	// What must not stop half way ends only if another command has taken over.
	steady, lose := context.WithCancelCause(context.WithoutCancel(ctx))
	defer lose(nil)
	if step.Resumes {
		r.doing("taking over from the earlier command")
		r.record, err = r.journal.takeOver(ctx)
	} else {
		err = await(steady, apiPatience, func(ctx context.Context) error { return r.journal.create(ctx, &r.record) })
	}
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	renewing, endRenewing := context.WithCancel(steady)
	renewed := make(chan struct{})
	go func() {
		defer close(renewed)
		if err := r.journal.renew(renewing); err != nil {
			lose(err)
			stop(err)
		}
	}()
	ended, err := r.carryOut(ctx, steady, step)
	endRenewing()
	<-renewed
	if ended {
		return errors.Join(err, await(steady, apiPatience, r.journal.remove))
	}
	leaving, cancel := context.WithTimeout(steady, nodeTimeout)
	defer cancel()
	_ = r.journal.leave(leaving) // otherwise the next command waits a little
	return err
}

// carryOut reports whether nothing is left for another command to do.
func (r *run) carryOut(ctx, steady context.Context, step *Step) (ended bool, _ error) {
	if step.Action == Cancel {
		if r.Committed {
			return false, errors.New("the copy has been committed meanwhile: run this again")
		}
		err := r.rollBack(steady, true)
		return err == nil, err
	}
	if !r.Committed {
		failure := r.prepare(ctx, step.Resumes)
		if failure != nil {
			return r.giveUp(ctx, steady, failure)
		}
		r.Committed = true
	} else if failure := await(ctx, apiPatience, r.checkStillExact); errors.Is(failure, errFenceLifted) {
		r.Committed = false
		return r.giveUp(ctx, steady, failure)
	} else if failure != nil {
		return false, failure
	}
	if err := r.finish(steady); err != nil {
		return false, fmt.Errorf("%w\nBoth volumes are whole, and the claims are half switched: "+
			"run the same command again", err)
	}
	return true, nil
}

func (r *run) giveUp(ctx, steady context.Context, failure error) (ended bool, _ error) {
	if errors.Is(failure, errTakenOver) {
		return false, failure
	}
	discard := ctx.Err() == nil && !errors.As(failure, new(laterError))
	if err := r.rollBack(steady, discard); err != nil {
		return false, fmt.Errorf("%w\nThat could not be undone, so pods may be held up: run the same command again: %w",
			failure, err)
	}
	if discard {
		return true, fmt.Errorf("%w\nThe claims keep their volumes", failure)
	}
	return false, fmt.Errorf("%w\nThe claims keep their volumes. The same command goes on with the copy", failure)
}

// prepare does all that comes before the commit.
func (r *run) prepare(ctx context.Context, resumes bool) error {
	if resumes {
		if err := r.rollBack(ctx, false); err != nil {
			return err
		}
	}
	r.doing("preparing the volumes")
	if err := r.awaitEach(ctx, apiPatience, r.hold, r.offerSource, r.requestTarget); err != nil {
		return err
	}
	if err := r.awaitEach(ctx, driverPatience, r.findTarget, r.checkRemovable); err != nil {
		return err
	}
	if err := r.copyAndStop(ctx); err != nil {
		return err
	}
	if err := await(ctx, driverPatience, r.removeCopier); err != nil {
		return err
	}
	r.doing("waiting until the old volumes are detached")
	if err := await(ctx, driverPatience, r.checkDetached); err != nil {
		return err
	}
	if r.Action != Copy {
		if err := r.awaitEach(ctx, driverPatience, r.checkCopierUnstaged); err != nil {
			return err
		}
		r.letKubeletForgetDevices()
	}
	return r.awaitEach(ctx, apiPatience, r.checkFenced, r.planNew)
}

// copyAndStop ends with the pods stopped, and the targets exact.
func (r *run) copyAndStop(ctx context.Context) error {
	var pods []*corev1.Pod
	err := await(ctx, apiPatience, func(ctx context.Context) (err error) {
		pods, err = r.placedPods(ctx)
		return err
	})
	if err != nil {
		return err
	}
	var c *copier
	if r.Live = r.canCopyLive(pods); r.Live {
		if c, err = r.startCopier(ctx); err != nil {
			return err
		}
		defer c.close()
		if err := r.copyLive(ctx, c); err != nil {
			return err
		}
	}
	if err := r.stopPods(ctx); err != nil || r.Action == GoBack {
		return err
	}
	if c == nil {
		if err := r.awaitEach(ctx, apiPatience, r.claimFencedSource); err != nil {
			return err
		}
		if c, err = r.startCopier(ctx); err != nil {
			return err
		}
		defer c.close()
	}
	if r.Action == CopyBack {
		if err := c.pass(ctx, nodeapi.CheckPass, "checking that the data fits", nil); err != nil {
			return err
		}
		if err := r.awaitEach(ctx, apiPatience, r.markOverwritten); err != nil {
			return err
		}
	}
	return c.pass(ctx, nodeapi.LastPass, "copying the rest", nil)
}

// copyLive does passes for as long as each is much shorter than the one before.
func (r *run) copyLive(ctx context.Context, c *copier) error {
	const shortEnough = time.Second
	doing := "copying while the pods run"
	for last := time.Duration(0); ; doing = "copying what has changed" {
		start := time.Now()
		if err := c.pass(ctx, nodeapi.LivePass, doing, r.checkPodsStay); err != nil {
			return err
		}
		taken := time.Since(start)
		if taken < shortEnough || last > 0 && taken > last*2/3 {
			return nil
		}
		last = taken
	}
}

// finish does all from the commit on. Each step can be repeated, whatever later ones have done.
func (r *run) finish(ctx context.Context) error {
	r.doing("switching the claims")
	if err := await(ctx, driverPatience, r.save); err != nil {
		return err
	}
	return r.awaitEach(ctx, driverPatience, r.removeOld, r.retainTarget, r.removeClaims, r.removeTarget, r.createNew,
		r.bindNew, r.keepOld, r.freePods)
}

func (r *run) save(ctx context.Context) error { return r.journal.save(ctx, &r.record) }

// rollBack gives the app its volumes back as soon as that is safe. With discard it also removes what the copy has made.
func (r *run) rollBack(ctx context.Context, discard bool) error {
	r.doing("giving the claims their volumes back")
	// Saving proves that no other command has taken over, and committed.
	if err := await(ctx, driverPatience, r.save); err != nil {
		return err
	}
	if !r.Live { // the app may start on another node than the copier's
		if err := await(ctx, driverPatience, r.removeCopier); err != nil {
			return err
		}
		if err := r.awaitCopierUnstaged(ctx); err != nil {
			return err
		}
	}
	if err := r.awaitEach(ctx, driverPatience, r.unfence, r.letGo); err != nil {
		return err
	}
	if err := await(ctx, driverPatience, r.removeCopier); err != nil {
		return err
	}
	if err := r.awaitEach(ctx, driverPatience, r.removeFencedSource); err != nil || !discard {
		return err
	}
	return r.awaitEach(ctx, driverPatience, r.doomTarget, r.removeClaims, r.removeSecondPV)
}
