package failover

import (
	"context"
	"maps"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/kube"
)

// timers measure by the controller's own clock how long things have been so.
type timers struct{ last, this map[[2]string]time.Time }

// turn begins a pass. It forgets what the last one did not ask about.
func (t *timers) turn() { t.last, t.this = t.this, map[[2]string]time.Time{} }

// since gives the time for which every pass has found a subject in a state.
func (t *timers) since(subject, state string) time.Duration {
	key := [2]string{subject, state}
	if t.this[key].IsZero() {
		if t.this[key] = t.last[key]; t.this[key].IsZero() {
			t.this[key] = time.Now()
		}
	}
	return time.Since(t.this[key])
}

// repeatAfter keeps a lasting warning in view, since the API server drops an event after an hour.
const repeatAfter = 20 * time.Minute

// notices raises events on claims, and none twice in a row.
type notices struct {
	raise  func(context.Context, *corev1.Event) error
	raised map[string]time.Time
	swept  time.Time
}

func (n *notices) warn(ctx context.Context, v *subject, reason, message string) {
	n.tell(ctx, v, corev1.EventTypeWarning, reason, message)
}

func (n *notices) tell(ctx context.Context, v *subject, kind, reason, message string) (told bool) {
	about := kube.ClaimRef(v.claim.Namespace, v.claim.Name, v.claim.UID)
	event := kube.NewWarning(about, reason, message, v.claim.UID, v.id, v.standby.Token, reason, message)
	event.Namespace, event.Type = v.claim.Namespace, kind
	if time.Since(n.swept) > repeatAfter/4 {
		maps.DeleteFunc(n.raised, func(_ string, at time.Time) bool { return time.Since(at) > repeatAfter })
		n.swept = time.Now()
	}
	if _, raised := n.raised[event.Name]; raised {
		return true
	}
	if err := kube.IgnoreExists(n.raise(ctx, event)); err != nil {
		klog.ErrorS(err, "Cannot raise an event", "claim", klog.KObj(v.claim), "reason", reason)
		return false
	}
	n.raised[event.Name] = time.Now()
	return true
}
