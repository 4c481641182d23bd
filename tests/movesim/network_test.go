package movesim

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/runtime"

	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	apiServer = "api"

	dialTimeout = 3 * time.Second
	keepalive   = 30 * time.Second // after which a stream that carries nothing is given up
	resend      = 500 * time.Millisecond
)

// broadcast is under the world's lock.
type broadcast struct{ next chan struct{} }

func (b *broadcast) send() {
	if b.next != nil {
		close(b.next)
		b.next = nil
	}
}

func (b *broadcast) await() <-chan struct{} {
	if b.next == nil {
		b.next = make(chan struct{})
	}
	return b.next
}

// carries needs the world's lock, as do the next two.
func (w *world) carries(from, to string) bool {
	return w.cut[[2]string{from, to}] == 0 && !w.poweredOff[from] && !w.poweredOff[to]
}

func (w *world) connects(a, b string) bool   { return w.carries(a, b) && w.carries(b, a) }
func (w *world) reachesAPI(name string) bool { return w.connects(name, apiServer) }

// follow is a watch. It stands still while the API server is out of reach, and then lists afresh.
func follow[T interface {
	object[T]
	runtime.Object
}](p *process, objects table[T]) func(context.Context, kube.Follower[T]) {
	return func(ctx context.Context, follower kube.Follower[T]) {
		var seen table[T]
		for lag := time.Millisecond; sleep(ctx, lag); {
			var changed, deleted []T
			var next <-chan struct{}
			listing := seen == nil
			p.w.do(func() {
				if !p.w.reachesAPI(p.name) {
					seen, lag = nil, time.Second
					return
				}
				if next, lag = p.w.changed.await(), 10*time.Millisecond; p.w.lossy && p.w.random.IntN(40) == 0 {
					lag = time.Duration(p.w.random.Int64N(int64(5 * time.Second)))
				}
				if listing {
					seen = table[T]{}
				}
				changed, deleted = seen.catchUp(objects)
			})
			if next == nil {
				continue
			}
			if listing {
				follower.Listed(changed)
				changed = nil
			}
			for _, o := range deleted {
				follower.Changed(o, true)
			}
			for _, o := range changed {
				follower.Changed(o, false)
			}
			select {
			case <-next:
			case <-ctx.Done():
			}
		}
	}
}

func (t table[T]) catchUp(now table[T]) (changed, deleted []T) {
	for name, o := range t {
		if found, exists := now[name]; !exists || found.GetUID() != o.GetUID() {
			deleted = append(deleted, o)
			delete(t, name)
		}
	}
	for name, o := range now {
		if known, exists := t[name]; !exists || known.GetResourceVersion() != o.GetResourceVersion() {
			t[name], changed = o.DeepCopy(), append(changed, o.DeepCopy())
		}
	}
	return changed, deleted
}

// each makes a Follower of a function that takes new and changed objects.
func each[T runtime.Object](notice func(T)) kube.Follower[T] {
	return kube.Follower[T]{
		Listed: func(all []T) {
			for _, o := range all {
				notice(o)
			}
		},
		Changed: func(o T, deleted bool) {
			if !deleted {
				notice(o)
			}
		},
	}
}

// socket is one end of a stream between nodes. Nothing crosses a partition, not even the news of its end.
type socket struct {
	w      *world
	node   string
	far    *socket
	ctx    context.Context
	close  context.CancelFunc
	inbox  chan []byte
	unread []byte
}

var errBroken = volume.ErrOffline.Errorf("the stream is broken")

func newStream(from, to *process) (near, far *socket) {
	end := func(p *process) *socket {
		s := &socket{w: p.w, node: p.name, inbox: make(chan []byte, 64)}
		s.ctx, s.close = context.WithCancel(p.ctx)
		return s
	}
	near, far = end(from), end(to)
	near.far, far.far = far, near
	return near, far
}

func (s *socket) Close() error {
	s.close()
	return nil
}

func (s *socket) awaitLink(from, to string) bool {
	for start, up := time.Now(), false; s.ctx.Err() == nil && time.Since(start) < keepalive; sleep(s.ctx, resend) {
		if s.w.do(func() { up = s.w.carries(from, to) }); up {
			return true
		}
	}
	s.close()
	return false
}

func (s *socket) Write(data []byte) (int, error) {
	if !s.awaitLink(s.node, s.far.node) {
		return 0, errBroken
	}
	select {
	case s.far.inbox <- append([]byte(nil), data...):
		return len(data), nil
	case <-s.ctx.Done():
	case <-s.far.ctx.Done():
	}
	return 0, errBroken
}

func (s *socket) Read(into []byte) (int, error) {
	for len(s.unread) == 0 {
		select {
		case s.unread = <-s.inbox:
		case <-s.ctx.Done():
			return 0, errBroken
		case <-s.far.ctx.Done():
			if len(s.inbox) == 0 {
				s.awaitLink(s.far.node, s.node)
				return 0, errBroken
			}
		case <-time.After(keepalive):
			s.awaitLink(s.far.node, s.node)
		}
	}
	n := copy(into, s.unread)
	s.unread = s.unread[n:]
	return n, nil
}
