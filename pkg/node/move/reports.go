package move

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
)

const progressInterval = time.Second

// reports is what this node has to say of its moves.
type reports struct {
	publish func(change func(*v1alpha1.LocalPathNodeStatus))

	mu        sync.Mutex
	byKey     map[string]v1alpha1.MoveReport
	published map[string]v1alpha1.MoveReport
	heartbeat time.Time
}

// edit changes a report. Anything but a count of bytes is published at once.
func (r *reports) edit(key string, change func(*v1alpha1.MoveReport)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	before, existed := r.byKey[key]
	after := before
	change(&after)
	r.byKey[key] = after
	if !existed || after.DiffersFrom(before) {
		r.flush()
	}
}

func (r *reports) get(key string) v1alpha1.MoveReport {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.byKey[key]
}

func (r *reports) remove(key string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.byKey, key)
}

// run publishes progress, removals and heartbeats until ctx ends. A node with no move writes nothing.
func (r *reports) run(ctx context.Context) {
	wait.UntilWithContext(ctx, func(context.Context) {
		r.mu.Lock()
		defer r.mu.Unlock()
		due := len(r.byKey) > 0 && time.Since(r.heartbeat) > v1alpha1.MoveHeartbeatInterval-progressInterval
		if due || !maps.Equal(r.byKey, r.published) {
			r.flush()
		}
	}, progressInterval)
}

// flush needs r.mu. The controller takes reports as new only with a new heartbeat, which is stored in microseconds.
func (r *reports) flush() {
	r.published = maps.Clone(r.byKey)
	r.heartbeat = slices.MaxFunc([]time.Time{time.Now(), r.heartbeat.Add(time.Microsecond)}, time.Time.Compare)
	r.publish(func(status *v1alpha1.LocalPathNodeStatus) {
		status.Moves, status.MoveHeartbeat = r.published, metav1.NewMicroTime(r.heartbeat)
	})
}
