package movesim

import (
	"context"
	"errors"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	control "github.com/localpath-csi/localpath-csi/pkg/controller/move"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
	agent "github.com/localpath-csi/localpath-csi/pkg/node/move"
	"github.com/localpath-csi/localpath-csi/pkg/transfer"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const controller, user = "controller", "user"

var (
	parties = []string{controller, "a", "b"}
	errLost = errors.New("the call was lost")
)

// process is one life of the controller or of a node's driver. Once it is killed, none of its calls has any effect.
type process struct {
	w        *world
	name     string
	ctx      context.Context
	kill     func()
	handlers map[string]transfer.Handler
}

func (p *process) read(ctx context.Context, act func() error) (err error) {
	w := p.w
	var there, back time.Duration
	var loseRequest, loseAnswer bool
	w.do(func() {
		odds := func(n int) bool { return w.lossy && p.name != user && w.random.IntN(n) == 0 }
		delay := func() time.Duration {
			if odds(40) {
				return time.Duration(w.random.Int64N(int64(5 * time.Second)))
			}
			return time.Duration(w.random.Int64N(int64(5 * time.Millisecond)))
		}
		there, back, loseRequest, loseAnswer = delay(), delay(), odds(100), odds(100)
	})
	if !sleep(ctx, there) || loseRequest {
		return errLost
	}
	w.do(func() {
		if err = p.ctx.Err(); err == nil {
			err = act()
		}
	})
	if !sleep(ctx, back) || loseAnswer || p.ctx.Err() != nil {
		return errLost
	}
	return err
}

func (p *process) write(ctx context.Context, act func() error) error {
	return p.read(ctx, func() error {
		err := act()
		p.w.writes++
		p.w.checkData()
		p.w.afterWrite()
		return err
	})
}

// start, stop and outage need the world's lock.
func (w *world) start(name string) {
	p := &process{w: w, name: name, handlers: map[string]transfer.Handler{}}
	p.ctx, p.kill = context.WithCancel(w.ctx)
	if name == controller {
		p.control()
	} else {
		if w.plugins[name] == nil || w.poweredOff[name] {
			w.plugins.put(w, &corev1.Pod{
				ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: corev1.PodSpec{NodeName: name},
			})
		}
		p.serve()
	}
	w.running[name], w.poweredOff[name] = p, false
}

// stop kills a process. Without power its node's pod and kubelet stop too, and its plugin comes back as a new pod.
func (w *world) stop(name string, power bool) {
	w.running[name].kill()
	delete(w.running, name)
	if w.poweredOff[name] = !power; power {
		return
	}
	for uid, ids := range w.mounts {
		if w.data[ids[0]].node == name {
			delete(w.mounts, uid)
		}
	}
}

func (w *world) outage(name string, power bool, length time.Duration) {
	if w.running[name] == nil || w.ctx.Err() != nil {
		return
	}
	w.stop(name, power)
	w.goroutines.Go(func() {
		if sleep(w.ctx, length) {
			w.do(func() { w.start(name) })
		}
	})
}

// watch hands over each object that is new or has changed, until the process ends.
func watch[T object[T]](p *process, objects table[T], notice func(T)) {
	for seen := map[string]string{}; sleep(p.ctx, tickEvery); {
		var changed []T
		p.w.do(func() {
			for name, o := range objects {
				if seen[name] != o.GetResourceVersion() {
					seen[name], changed = o.GetResourceVersion(), append(changed, o.DeepCopy())
				}
			}
		})
		for _, o := range changed {
			notice(o)
		}
	}
}

func (p *process) control() {
	w := p.w
	c := &control.Controller{
		Journals: p.configMaps(),
		Rebind: pvswap.Cluster{Journals: p.configMaps(), Volumes: p.volumes(),
			Claims: func(string) pvswap.Objects[*corev1.PersistentVolumeClaim] {
				return client[*corev1.PersistentVolumeClaim]{p, w.claims}
			}},
		Pods: func(string) control.Pods { return pods{client[*corev1.Pod]{p, w.pods}} },
		Node: func(ctx context.Context, name string) (*corev1.Node, error) {
			node := &corev1.Node{}
			return node, p.read(ctx, func() error {
				if !w.poweredOff[name] {
					ready := corev1.NodeCondition{Type: corev1.NodeReady, Status: corev1.ConditionTrue}
					node.Status.Conditions = []corev1.NodeCondition{ready}
				}
				if w.nodeGone[name] {
					return notFound(name)
				}
				return nil
			})
		},
		Raise: func(ctx context.Context, event *corev1.Event) error { return p.raise(ctx, event.Name, event.Reason) },
	}
	w.goroutines.Go(func() { watch(p, w.plugins, c.Hear) })
	w.goroutines.Go(func() {
		watch(p, w.configMaps, func(stored *corev1.ConfigMap) {
			if metav1.HasLabel(stored.ObjectMeta, movestore.Label) {
				c.Notice(p.ctx, stored)
			}
		})
		c.Wait()
	})
	w.goroutines.Go(func() {
		for sleep(p.ctx, 5*time.Second) {
			backups, _ := p.volumes().List(p.ctx, metav1.ListOptions{})
			for _, pv := range backups.Items {
				if stored := pvswap.BackupOf(&pv); stored != nil {
					_, _ = c.Rebind.GetJournal(p.ctx, stored.Name)
				}
			}
			for _, name := range claimNames {
				_ = c.Rebind.Advance(p.ctx, pvswap.JournalName(name)) // as rebind.Run does, which retries
			}
		}
	})
}

func (p *process) raise(ctx context.Context, name, reason string) error {
	return p.read(ctx, func() error {
		p.w.events[name] = reason
		return nil
	})
}

func (p *process) serve() {
	w := p.w
	a := agent.New(agent.Options{
		Node: p.name, Engine: disk{p}, Endpoint: p, Journals: p.configMaps(), Volumes: p.volumes(),
		NodeName: func(_ context.Context, value string) (string, error) { return value, nil },
		Annotate: func(ctx context.Context, key string, value *string) error {
			return p.write(ctx, func() error {
				pod := w.plugins[p.name]
				if pod.Annotations = nil; value != nil {
					pod.Annotations = map[string]string{key: *value}
				}
				w.plugins.put(w, pod)
				return nil
			})
		},
		Warn: func(ctx context.Context, id volume.ID, _ string) error { return p.raise(ctx, string(id), "kept") },
	})
	w.goroutines.Go(func() { a.Run(p.ctx) })
	w.goroutines.Go(func() { watch(p, w.configMaps, func(stored *corev1.ConfigMap) { a.Notice(p.ctx, stored) }) })
}
