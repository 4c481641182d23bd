package engine

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/host/selinux"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	labelPoll = 100 * time.Millisecond
	// Nothing tells when the runtime's own relabel has ended, so ours is checked again at growing intervals, up to
	// this.
	lastLabelCheck = 30 * time.Second
	// labelReminder is how often a lasting conflict is reported, since events expire.
	labelReminder   = 10 * time.Minute
	labelAPITimeout = 5 * time.Second

	conflictMessage = "pods with different SELinux levels share the volume. Each time a container starts, " +
		"the runtime takes the files for its pod, and the others get \"permission denied\" until the driver " +
		"has opened them to all again. Give the pods the same spec.securityContext.seLinuxOptions.level, " +
		"such as s0:c100,c200"
)

// SELinuxCluster is what a Cluster can do besides for a node with SELinux.
type SELinuxCluster interface {
	// PodLevels gives the level that each pod of this node sets for all its containers, by UID.
	PodLevels(ctx context.Context) (map[string]string, error)
	// WarnClaim raises an event on a volume's claim, unless it has that one.
	WarnClaim(ctx context.Context, v *volume.Volume, reason, message string) error
}

// labelWatch has a goroutine for each volume at risk, so that a disk which hangs holds up no other.
type labelWatch struct {
	mu      sync.Mutex
	users   map[volume.ID]selinux.Users
	watched map[volume.ID]bool

	labelled sync.Map // the mounted read-only targets for which a walk has ended
}

// watchLabels notices mounts from before a restart, and those that have gone.
func (e *Engine) watchLabels(ctx context.Context) {
	for running := selinux.Enabled(); running; running = sleep(ctx, watchInterval) {
		e.findLabelUsers(ctx)
	}
}

func (e *Engine) findLabelUsers(ctx context.Context) map[volume.ID]selinux.Users {
	w := &e.labels
	w.mu.Lock()
	defer w.mu.Unlock()
	mounts, err := selinux.Mounts()
	if err != nil {
		klog.ErrorS(err, "Cannot read the mount table")
		return w.users
	}
	w.users = map[volume.ID]selinux.Users{}
	for _, m := range mounts {
		if id, _ := e.state.MountedAt(m.Target); id != "" {
			w.users[id] = append(w.users[id], m)
		}
	}
	if w.watched == nil {
		w.watched = map[volume.ID]bool{}
	}
	for id, users := range w.users {
		if users.AtRisk() && !w.watched[id] && ctx.Err() == nil {
			w.watched[id] = true
			e.background.Go(func() { (&labelKeeper{engine: e, id: id}).run(ctx) })
		}
	}
	return w.users
}

// next gives a watched volume's mounts, or nil once its watch has ended. That waits for work in hand.
func (w *labelWatch) next(id volume.ID, idle bool) selinux.Users {
	w.mu.Lock()
	defer w.mu.Unlock()
	if users := w.users[id]; users.AtRisk() || (len(users) > 0 && !idle) {
		return users
	}
	delete(w.watched, id)
	return nil
}

// labelForPod follows a mount, under the volume's lock. A walk that fails does not fail the mount, since SELinux may
// not confine the pod.
func (e *Engine) labelForPod(s *store, v *volume.Volume, p Publication) error {
	if !selinux.Enabled() {
		return nil
	}
	ctx := e.jobs.ctx
	users := e.findLabelUsers(ctx)[v.ID]
	// A walk can outlast the kubelet's call, and its retry must not begin another.
	if _, done := e.labels.labelled.Load(p.Target); done || len(users) == 0 || p.Flags&volume.ReadOnly == 0 {
		return nil
	}
	var levels map[string]string
	if cluster, can := e.options.Cluster.(SELinuxCluster); can {
		asking, cancel := context.WithTimeout(ctx, labelAPITimeout)
		defer cancel()
		var err error
		if levels, err = cluster.PodLevels(asking); err != nil {
			// A guess would open a private volume to every container.
			return volume.ErrBusy.Errorf("waiting for the API server to give the pods' SELinux levels: %w", err)
		}
	}
	if label := users.ForReader(levels); label != "" {
		e.reportRelabel(ctx, v.ID, s.relabel(ctx, v, users, label))
		e.labels.labelled.Store(p.Target, true)
	}
	return nil
}

// relabel needs the volume's lock, which also keeps it out of a copy's pause.
func (s *store) relabel(ctx context.Context, v *volume.Volume, users selinux.Users, label selinux.Label) error {
	walk := func(root *linux.Dir) error {
		changed, err := tree.Relabel(ctx, root, string(label))
		if changed > 0 {
			klog.InfoS("Relabelled volume", "volume", v.ID, "label", label, "files", changed)
		}
		return err
	}
	if v.Backend != volume.Image {
		return s.withData(v, func(_ backend.Backend, data backend.Data) error { return data.WithDir(walk) })
	}
	mounted := slices.DeleteFunc(slices.Clone(users), func(m selinux.Mount) bool {
		return s.publishedAt(v, m.Target) != nil
	})
	if len(mounted) == 0 {
		return nil
	}
	writer := max(slices.IndexFunc(mounted, func(m selinux.Mount) bool { return !m.ReadOnly }), 0)
	return linux.OpenWritable(mounted[writer].Target, walk)
}

func (e *Engine) reportRelabel(ctx context.Context, id volume.ID, err error) {
	if err == nil || ctx.Err() != nil || errors.Is(err, tree.ErrMoved) {
		return
	}
	klog.ErrorS(err, "Cannot relabel volume", "volume", id)
	e.warnClaim(ctx, id, volume.EventRelabelFailed,
		"SELinux may deny the volume's pods, since it cannot be relabelled: "+err.Error()+
			". Mend that, and restart a pod")
}

func (e *Engine) warnClaim(ctx context.Context, id volume.ID, reason, message string) {
	cluster, can := e.options.Cluster.(SELinuxCluster)
	v, err := e.Get(id)
	if !can || err != nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, labelAPITimeout)
	defer cancel()
	if err := cluster.WarnClaim(ctx, v.Volume, reason, message); err != nil {
		klog.ErrorS(err, "Cannot raise an event", "reason", reason, "message", message)
	}
}

// labelKeeper gives a volume back to all its pods whenever the runtime has taken it for one.
type labelKeeper struct {
	engine *Engine
	id     volume.ID

	seen    []selinux.Label
	verdict selinux.Verdict
	judged  time.Time
	warned  time.Time
	// A relabel is due then, unless that is zero. The next follows after delay.
	due   time.Time
	delay time.Duration
}

func (k *labelKeeper) run(ctx context.Context) {
	idle := false
	for first := true; ctx.Err() == nil; first = false {
		users := k.engine.labels.next(k.id, idle)
		if users == nil {
			return
		}
		k.look(users)
		if first && k.verdict.Conflict { // a driver may have ended halfway
			k.schedule()
		}
		if !k.due.IsZero() && !time.Now().Before(k.due) {
			k.share(ctx, users)
		}
		if k.verdict.Conflict && time.Since(k.warned) > labelReminder {
			k.warned = time.Now()
			k.engine.background.Go(func() {
				k.engine.warnClaim(ctx, k.id, volume.EventSELinuxConflict, conflictMessage)
			})
		}
		idle = !users.AtRisk() && k.due.IsZero() // a pod that has left may have taken the files first
		sleep(ctx, labelPoll)
	}
}

func (k *labelKeeper) schedule() { k.due, k.delay = time.Now(), labelPoll }

func (k *labelKeeper) look(users selinux.Users) {
	labels := users.Labels()
	changed := !slices.Equal(labels, k.seen)
	if !changed && users.AtRisk() && time.Since(k.judged) < 5*labelPoll {
		return
	}
	was := k.verdict
	k.seen, k.verdict, k.judged = labels, users.Judge(labels), time.Now()
	switch {
	case k.verdict.Denied && (changed || !was.Denied):
		k.schedule()
	case k.verdict.Denied && k.due.IsZero():
		k.due = time.Now().Add(lastLabelCheck)
	case k.verdict.Shared == "", !k.verdict.Denied && labels[0] != k.verdict.Shared:
		k.due = time.Time{} // the pods that are left agree on a private label
	}
}

func (k *labelKeeper) share(ctx context.Context, users selinux.Users) {
	release, err := k.engine.busy.wait(ctx, "volume", k.id.Key())
	if err != nil {
		return
	}
	err = k.engine.inspect(k.id, func(s *store, v *volume.Volume) error {
		return s.relabel(ctx, v, users, k.verdict.Shared)
	})
	release()
	k.seen = users.Labels() // so that the same pod's next relabel is news
	k.engine.reportRelabel(ctx, k.id, err)
	if k.due = time.Now().Add(k.delay); k.delay > lastLabelCheck {
		k.due = time.Time{}
	} else {
		k.delay *= 4
	}
}
