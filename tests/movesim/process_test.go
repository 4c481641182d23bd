package movesim

import (
	"context"
	"errors"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	control "github.com/localpath-csi/localpath-csi/pkg/controller/move"
	"github.com/localpath-csi/localpath-csi/pkg/controller/upgrade"
	agent "github.com/localpath-csi/localpath-csi/pkg/node/move"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const controller, user = "controller", "user"

var (
	parties = []string{controller, "a", "b"}
	errLost = errors.New("the call was lost")
)

// process is one life of the controller or of a node's driver. Once it is killed, none of its calls has any effect.
type process struct {
	w     *world
	name  string
	ctx   context.Context
	kill  func()
	agent *agent.Agent // nil for the controller
	local bool         // its calls go to a disk, so none is lost
}

func (p *process) read(ctx context.Context, act func() error) (err error) {
	w := p.w
	var there, back time.Duration
	var loseRequest, loseAnswer, cutOff bool
	w.do(func() {
		odds := func(n int) bool { return w.lossy && p.name != user && !p.local && w.random.IntN(n) == 0 }
		delay := func() time.Duration {
			if odds(40) {
				return time.Duration(w.random.Int64N(int64(5 * time.Second)))
			}
			return time.Duration(w.random.Int64N(int64(5 * time.Millisecond)))
		}
		if !p.local {
			w.requests[p.name]++
		}
		there, back, loseRequest, loseAnswer = delay(), delay(), odds(100), odds(100)
	})
	if !sleep(ctx, there) || loseRequest {
		return errLost
	}
	w.do(func() {
		if cutOff = !p.local && p.name != user && !w.reachesAPI(p.name); cutOff {
			return
		}
		if err = p.ctx.Err(); err == nil {
			err = act()
		}
	})
	if cutOff {
		sleep(ctx, dialTimeout)
		return errLost
	}
	if !sleep(ctx, back) || loseAnswer || p.ctx.Err() != nil {
		return errLost
	}
	return err
}

func (p *process) write(ctx context.Context, act func() error) error {
	return p.read(ctx, func() error {
		err := act()
		p.w.writes++
		p.w.check()
		p.w.afterWrite()
		return err
	})
}

// start, stop and outage need the world's lock.
func (w *world) start(name string) {
	p := &process{w: w, name: name}
	p.ctx, p.kill = context.WithCancel(w.ctx)
	if name == controller {
		p.control()
	} else {
		p.serve()
	}
	w.running[name], w.poweredOff[name] = p, false
}

// stop kills a process. Without power its node's pod and kubelet stop too.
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

func (w *world) node(name string) *corev1.Node {
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{volume.TopologyKey: name}}}
	if !w.poweredOff[name] {
		node.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}
	}
	return node
}

func (p *process) control() {
	w := p.w
	c := control.New(control.Options{
		Store: p.store(), Swaps: p.swaps(), Objects: w.objects,
		Pods: func(string) control.Pods { return pods{client[*corev1.Pod]{p, w.pods}} },
		Node: func(ctx context.Context, name string) (node *corev1.Node, err error) {
			err = p.read(ctx, func() error {
				if node = w.node(name); w.nodeGone[name] {
					return notFound(name)
				}
				return nil
			})
			return node, err
		},
		Raise: func(ctx context.Context, event *corev1.Event) error { return p.raise(ctx, event.Name, event.Reason) },
	})
	w.goroutines.Go(func() { c.Run(p.ctx) })
	w.goroutines.Go(func() { watch(p, w.statuses, c.NodeChanged) })
	w.goroutines.Go(func() { watch(p, w.volumeMoves, c.MoveChanged) })
	// As upgrade.Run and pvswap.Run do, which retry.
	w.goroutines.Go(func() {
		for delay := tickEvery; sleep(p.ctx, delay); delay = 5 * time.Second {
			_ = upgrade.Importer{Moves: p.store(), Swaps: p.swaps()}.Import(p.ctx)
		}
	})
	w.goroutines.Go(func() {
		for sleep(p.ctx, 5*time.Second) {
			for _, name := range claimNames {
				_ = p.swaps().Advance(p.ctx, name)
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
	var mu sync.Mutex
	wanted, changed := &v1alpha1.LocalPathNode{ObjectMeta: metav1.ObjectMeta{Name: p.name}}, make(chan struct{}, 1)
	publish := func(change func(*v1alpha1.LocalPathNodeStatus)) {
		mu.Lock()
		defer mu.Unlock()
		change(&wanted.Status)
		select {
		case changed <- struct{}{}:
		default:
		}
	}
	p.agent = agent.New(agent.Options{
		Node: p.name, Engine: disk{p}, Peers: p, Store: p.store(), Swaps: p.swaps(), Volumes: p.volumes(),
		Publish: publish,
		Warn:    func(ctx context.Context, id volume.ID, _ string) error { return p.raise(ctx, string(id), "kept") },
	})
	w.goroutines.Go(func() { p.agent.Run(p.ctx) })
	w.goroutines.Go(func() { watch(p, w.volumeMoves, p.agent.MoveChanged) })
	w.goroutines.Go(func() { // as nodestatus.Publisher does
		for p.ctx.Err() == nil {
			mu.Lock()
			status := wanted.DeepCopy()
			mu.Unlock()
			if p.write(p.ctx, func() error { w.statuses.put(w, status); return nil }) == nil {
				select {
				case <-changed:
				case <-p.ctx.Done():
				}
			}
		}
	})
}
