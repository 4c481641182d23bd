package mount

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/engine/catalog"
	"github.com/localpath-csi/localpath-csi/pkg/engine/pool"
	"github.com/localpath-csi/localpath-csi/pkg/engine/task"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/host/selinux"
	"github.com/localpath-csi/localpath-csi/pkg/nodestate"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	// LabelPoll is how often the labels of a volume at risk are read.
	LabelPoll  = 100 * time.Millisecond
	mountsPoll = 2 * time.Second
	// Nothing tells when the runtime's relabel has ended, so ours is checked again at intervals that grow up to this.
	lastLabelCheck = 30 * time.Second
	// labelReminder is how often a lasting conflict is reported, since events expire.
	labelReminder   = 10 * time.Minute
	labelAPITimeout = 5 * time.Second

	conflictMessage = "pods with different SELinux levels share the volume. Each time a container starts, " +
		"the runtime takes the files for its pod, and the others get \"permission denied\" until the driver " +
		"has opened them to all again. Give the pods the same spec.securityContext.seLinuxOptions.level, " +
		"such as s0:c100,c200"
)

// SELinuxCluster is what the cluster can do for a node with SELinux.
type SELinuxCluster interface {
	// PodLevels gives the level that each pod of this node sets for all its containers, by UID.
	PodLevels(ctx context.Context) (map[string]string, error)
	// WarnClaim raises an event on a volume's claim, unless it has that one.
	WarnClaim(ctx context.Context, v *volume.Volume, reason, message string) error
}

// Labeler keeps volumes' SELinux labels such that all their pods have access. It has a goroutine for each volume at
// risk, so that a disk which hangs holds up no other.
type Labeler struct {
	Pool       *pool.Pool
	Locks      *task.Locks
	State      *nodestate.State
	Cluster    SELinuxCluster  // may be nil
	Background *sync.WaitGroup // gets its goroutines

	mu      sync.Mutex
	users   map[volume.ID]selinux.Users
	watched map[volume.ID]bool

	labelled sync.Map // the mounted read-only targets for which a walk has ended
}

// Watch notices mounts from before a restart, and those that have gone.
func (l *Labeler) Watch(ctx context.Context) {
	for running := selinux.Enabled(); running; running = task.Sleep(ctx, mountsPoll) {
		l.Scan(ctx)
	}
}

// Scan reads the mount table, and starts to watch each volume at risk.
func (l *Labeler) Scan(ctx context.Context) map[volume.ID]selinux.Users {
	l.mu.Lock()
	defer l.mu.Unlock()
	mounts, err := selinux.Mounts()
	if err != nil {
		klog.ErrorS(err, "Cannot read the mount table")
		return l.users
	}
	l.users = map[volume.ID]selinux.Users{}
	for _, m := range mounts {
		if id, _ := l.State.MountedAt(m.Target); id != "" {
			l.users[id] = append(l.users[id], m)
		}
	}
	if l.watched == nil {
		l.watched = map[volume.ID]bool{}
	}
	for id, users := range l.users {
		if users.MayConflict() && !l.watched[id] && ctx.Err() == nil {
			l.watched[id] = true
			l.Background.Go(func() { (&labelKeeper{labeler: l, id: id}).run(ctx) })
		}
	}
	return l.users
}

// next gives a watched volume's mounts, or nil once its watch has ended. That waits for work in hand.
func (l *Labeler) next(id volume.ID, idle bool) selinux.Users {
	l.mu.Lock()
	defer l.mu.Unlock()
	if users := l.users[id]; users.MayConflict() || (len(users) > 0 && !idle) {
		return users
	}
	delete(l.watched, id)
	return nil
}

// Unmounted forgets a target.
func (l *Labeler) Unmounted(target string) { l.labelled.Delete(target) }

// Mounted follows a mount, under the volume's lock. A walk that fails does not fail the mount, since SELinux may
// not confine the pod.
func (l *Labeler) Mounted(ctx context.Context, s *pool.Store, v *volume.Volume, target string, readOnly bool) error {
	if !selinux.Enabled() {
		return nil
	}
	users := l.Scan(ctx)[v.ID]
	// A walk can outlast the kubelet's call, and its retry must not begin another.
	if _, done := l.labelled.Load(target); done || len(users) == 0 || !readOnly {
		return nil
	}
	var levels map[string]string
	if l.Cluster != nil {
		asking, cancel := context.WithTimeout(ctx, labelAPITimeout)
		defer cancel()
		var err error
		if levels, err = l.Cluster.PodLevels(asking); err != nil {
			// A guess would open a private volume to every container.
			return volume.ErrBusy.Errorf("waiting for the API server to give the pods' SELinux levels: %w", err)
		}
	}
	if label := users.LabelForReader(levels); label != "" {
		l.reportRelabel(ctx, v.ID, relabel(ctx, s, v, users, label))
		l.labelled.Store(target, true)
	}
	return nil
}

// relabel needs the volume's lock, which also keeps it out of a copy's pause.
func relabel(ctx context.Context, s *pool.Store, v *volume.Volume, users selinux.Users, label selinux.Label) error {
	walk := func(root *linux.Dir) error {
		changed, err := tree.Relabel(ctx, root, string(label))
		if changed > 0 {
			klog.InfoS("Relabelled volume", "volume", v.ID, "label", label, "files", changed)
		}
		return err
	}
	if !s.Backend(v).Traits().File {
		return s.WithData(v, func(_ backend.Backend, data backend.Data) error { return data.WithDir(walk) })
	}
	mounted := slices.DeleteFunc(slices.Clone(users), func(m selinux.Mount) bool {
		return s.CheckMounted(v, m.Target) != nil
	})
	if len(mounted) == 0 {
		return nil
	}
	writer := max(slices.IndexFunc(mounted, func(m selinux.Mount) bool { return !m.ReadOnly }), 0)
	return linux.OpenWritable(mounted[writer].Target, walk)
}

func (l *Labeler) reportRelabel(ctx context.Context, id volume.ID, err error) {
	if err == nil || ctx.Err() != nil || errors.Is(err, tree.ErrMoved) {
		return
	}
	klog.ErrorS(err, "Cannot relabel volume", "volume", id)
	l.warnClaim(ctx, id, volume.EventRelabelFailed,
		"SELinux may deny the volume's pods, since it cannot be relabelled: "+err.Error()+
			". Mend that, and restart a pod")
}

func (l *Labeler) warnClaim(ctx context.Context, id volume.ID, reason, message string) {
	var v *volume.Volume
	err := l.Pool.With(id, catalog.InService, func(_ *pool.Store, found *volume.Volume) error { v = found; return nil })
	if l.Cluster == nil || err != nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, labelAPITimeout)
	defer cancel()
	if err := l.Cluster.WarnClaim(ctx, v, reason, message); err != nil {
		klog.ErrorS(err, "Cannot raise an event", "reason", reason, "message", message)
	}
}

// labelKeeper gives a volume back to all its pods whenever the runtime has taken it for one.
type labelKeeper struct {
	labeler *Labeler
	id      volume.ID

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
		users := k.labeler.next(k.id, idle)
		if users == nil {
			return
		}
		k.judge(users)
		if first && k.verdict.Conflict { // a driver may have ended halfway
			k.schedule()
		}
		if !k.due.IsZero() && !time.Now().Before(k.due) {
			k.share(ctx, users)
		}
		if k.verdict.Conflict && time.Since(k.warned) > labelReminder {
			k.warned = time.Now()
			k.labeler.Background.Go(func() {
				k.labeler.warnClaim(ctx, k.id, volume.EventSELinuxConflict, conflictMessage)
			})
		}
		idle = !users.MayConflict() && k.due.IsZero() // a pod that has left may have taken the files first
		task.Sleep(ctx, LabelPoll)
	}
}

func (k *labelKeeper) schedule() { k.due, k.delay = time.Now(), LabelPoll }

func (k *labelKeeper) judge(users selinux.Users) {
	labels := users.Labels()
	changed := !slices.Equal(labels, k.seen)
	if !changed && users.MayConflict() && time.Since(k.judged) < 5*LabelPoll {
		return
	}
	was := k.verdict
	k.seen, k.verdict, k.judged = labels, users.Check(labels), time.Now()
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
	unlock, err := k.labeler.Locks.Wait(ctx, task.Volume, k.id.Key())
	if err != nil {
		return
	}
	err = k.labeler.Pool.With(k.id, catalog.InService, func(s *pool.Store, v *volume.Volume) error {
		return relabel(ctx, s, v, users, k.verdict.Shared)
	})
	unlock()
	k.seen = users.Labels() // so that the same pod's next relabel is news
	k.labeler.reportRelabel(ctx, k.id, err)
	if k.delay > lastLabelCheck {
		k.due = time.Time{}
	} else {
		k.due, k.delay = time.Now().Add(k.delay), 4*k.delay
	}
}
