package history

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/backup"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const groupPoll = 100 * time.Millisecond

var errNotDue = volume.ErrBusy.Errorf("the group needs no run of its own now")

// run makes the Points of one group.
type run struct {
	*Service
	keeping          volume.Keeping
	manual, takeOver bool
	progress         Progress

	group  []member
	result nodeapi.TaskResult
}

// Capture makes a run now.
func (s *Service) Capture(ctx context.Context, asked nodeapi.Capture, progress Progress) (nodeapi.TaskResult, error) {
	if _, err := s.worker(ctx, asked.Keeping); err != nil {
		return nodeapi.TaskResult{}, err
	}
	taken, err := s.runs[asked.Keeping].take(ctx, progress)
	if err != nil {
		return nodeapi.TaskResult{}, err
	}
	defer taken.give()
	r := &run{Service: s, keeping: asked.Keeping, manual: true, takeOver: asked.TakeOver}
	r.progress = taken.watch(progress)
	return r.capture(ctx, asked.Volume)
}

func (r *run) capture(ctx context.Context, id volume.ID) (nodeapi.TaskResult, error) {
	if err := r.gather(ctx, id); err != nil {
		return r.result, err
	}
	ids := idsOf(r.group)
	defer r.releaseTracks(ids)
	start := time.Now()
	worker, err := r.worker(ctx, r.keeping)
	if err == nil {
		r.noteUnfinished(func(count int) int { return count + 1 })
		defer r.noteUnfinished(func(int) int { return 0 })
		err = r.Engine.Capture(ctx, ids, func(ctx context.Context, all []engine.Captured, f engine.FindInstant) error {
			return r.save(ctx, worker, all, f)
		})
	}
	for _, m := range r.group {
		r.withTrack(m.ID, func(t *track) { t.took, t.paused = time.Since(start), r.result.Paused })
		if err != nil {
			r.noteFailure(ctx, m.ID, m.claim, err)
		}
	}
	return r.result, err
}

// noteUnfinished changes the count in the group's records. So a run that kills the driver is not repeated at each
// start, and raises an alert.
func (r *run) noteUnfinished(change func(count int) int) {
	for _, m := range r.group {
		v, err := r.Engine.Get(m.ID)
		if err != nil {
			continue
		}
		last := *v.History.Last(r.keeping)
		if count := change(last.Unfinished); count != last.Unfinished {
			last.Unfinished = count
			_ = r.Engine.NoteRun(m.ID, r.keeping, last) // a full disk must not stop a backup
		}
	}
}

// gather finds a volume's group, and takes its tracks. If a person has asked for this run, it waits for another that
// has one of them, and then looks again. Else that other will do.
func (r *run) gather(ctx context.Context, id volume.ID) error {
	for {
		leader, err := r.resolve(ctx, id, r.keeping)
		if err == nil && !r.manual && leader.plan.Schedule.Never() {
			return errNotDue // the record has yet to say so
		}
		if err == nil {
			r.group, err = r.groupOf(ctx, leader, r.keeping)
		}
		if err != nil {
			r.noteFailure(ctx, id, leader.claim, err)
			return err
		}
		if r.takeTracks(idsOf(r.group)) {
			return nil
		}
		if !r.manual {
			return errNotDue
		}
		if err := r.awaitTracks(ctx, idsOf(r.group)); err != nil {
			return err
		}
	}
}

func (r *run) anyRunning(ids []volume.ID) bool {
	return slices.ContainsFunc(ids, func(id volume.ID) bool {
		t := r.tracks[trackKey{id, r.keeping}]
		return t != nil && t.running
	})
}

// takeTracks takes all or none. A scheduled run takes none if another has served the first meanwhile.
func (r *run) takeTracks(ids []volume.ID) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	leader := r.tracks[trackKey{ids[0], r.keeping}]
	if r.anyRunning(ids) || !r.manual && (leader == nil || !leader.isDue(time.Now())) {
		return false
	}
	for _, id := range ids {
		key := trackKey{id, r.keeping}
		r.tracks[key] = cmp.Or(r.tracks[key], &track{})
		r.tracks[key].running = true
	}
	return true
}

func (r *run) releaseTracks(ids []volume.ID) {
	for _, id := range ids {
		r.withTrack(id, func(t *track) { t.running = false })
	}
}

func (r *run) awaitTracks(ctx context.Context, ids []volume.ID) error {
	return wait.PollUntilContextCancel(ctx, groupPoll, true, func(context.Context) (bool, error) {
		r.mu.Lock()
		defer r.mu.Unlock()
		return !r.anyRunning(ids), nil
	})
}

func (r *run) withTrack(id volume.ID, use func(*track)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if t := r.tracks[trackKey{id, r.keeping}]; t != nil {
		use(t)
	}
}

func (r *run) save(ctx context.Context, worker backup.Client, all []engine.Captured, find engine.FindInstant) error {
	members, total := make([]backup.Member, len(all)), int64(0)
	for i, c := range all {
		members[i], total = r.memberOf(r.group[i], c), total+c.UsedBytes
	}
	worker.Progress = func(p backup.Progress) {
		if p.Stage == backup.Reading {
			p.Total = max(total, p.Bytes)
		}
		r.progress.relay(p)
	}
	capture, err := worker.StartCapture(ctx, members, r.takeOver)
	if err != nil {
		return err
	}
	defer capture.Close()
	if r.result.Paused, err = find(ctx, capture); err == nil {
		err = r.checkStillBound(ctx)
	}
	if err == nil {
		r.result.Points, r.result.Warnings, err = capture.Commit(ctx)
	}
	for i, point := range r.result.Points {
		r.noteSuccess(r.group[i].ID, point)
	}
	if ctx.Err() == nil {
		if failure := capture.Prune(ctx); failure != nil && err == nil && ctx.Err() == nil {
			r.result.Warnings = append(r.result.Warnings, failure.Error())
		}
	}
	for _, warning := range r.result.Warnings {
		r.warn(ctx, r.group[0].ID, r.group[0].claim, volume.EventHistoryWarning, warning)
	}
	return err
}

// checkStillBound follows the instant, so that no Point of a released volume is newer than one of its claim's next.
// A long upload is not given up for an API server that is away.
func (r *run) checkStillBound(ctx context.Context) error {
	for _, m := range r.group {
		if _, err := r.resolve(ctx, m.ID, r.keeping); errors.Is(err, errNotBound) {
			return volume.ErrBusy.Errorf("claim %s has lost its volume during the %s", claims.Key(m.claim), r.keeping)
		}
	}
	return nil
}

func (r *run) warn(ctx context.Context, id volume.ID, claim *corev1.PersistentVolumeClaim, reason, message string) {
	fresh := true
	r.withTrack(id, func(t *track) { fresh = t.told.add(message, time.Now()) })
	if fresh {
		r.raise(ctx, refOf(claim), corev1.EventTypeWarning, reason, message)
	}
}

func (r *run) memberOf(m member, c engine.Captured) backup.Member {
	used := max(c.UsedBytes, 1)
	if c.Unmeasured {
		used = 0
	}
	return backup.Member{
		Repository: backup.Repository{Claim: claims.Key(m.claim), History: c.History},
		Place:      c.From, MmapTimes: c.MmapTimes, Reserve: c.Reserve, Volume: c.ID, Made: c.Since, Keep: m.plan.Keep,
		Used: used,
		Like: volume.Point{
			Volume: c.Name, Line: cmp.Or(c.Volume.History.Line, c.Name), Manual: r.manual,
			Class: claims.ClassName(m.claim), Size: c.Size, Hard: c.Hard(), Block: c.Block,
			AccessModes: claims.AccessModes(m.claim),
		},
	}
}

func (r *run) noteSuccess(id volume.ID, point volume.Point) {
	last := volume.Run{Time: point.Time, Group: point.Group}
	r.withTrack(id, func(t *track) {
		t.last, t.added, t.failure, t.backoff, t.retryAt = last, point.Added, nil, 0, time.Time{}
	})
	if err := r.Engine.NoteRun(id, r.keeping, last); err != nil {
		klog.ErrorS(err, "Cannot note a run in the volume's record, so a restart will repeat it", "volume", id)
	}
	klog.InfoS("Made a "+string(r.keeping), "volume", id, "claim", point.Claim.String(), "id", point.ShortID(),
		"bytes", point.Bytes, "added", point.Added, "paused", r.result.Paused)
}

// noteFailure passes over a run that was given up, or that gave way to other work on its volume.
func (r *run) noteFailure(ctx context.Context, id volume.ID, claim *corev1.PersistentVolumeClaim, err error) {
	if ctx.Err() != nil || errors.Is(err, volume.ErrBusy) {
		return
	}
	r.withTrack(id, func(t *track) { t.noteFailure(err, time.Now()) })
	if claim == nil {
		klog.V(1).InfoS("Cannot start a "+string(r.keeping), "volume", id, "err", err)
		return
	}
	klog.ErrorS(err, "Cannot make a "+string(r.keeping), "volume", id, "claim", claims.Key(claim).String())
	reason := eventsOf[r.keeping].failed
	if errors.Is(err, backup.ErrNotOwner) {
		reason = volume.EventNotBackedUp
	}
	r.warn(ctx, id, claim, reason, err.Error())
}
