package standby

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"math"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// A kubelet renews its Lease so often.
const leaseInterval = 10 * time.Second

// signs are the signs of life of a primary's node, for as long as a standby does not hear it. It is under Service.mu.
type signs struct {
	heartbeat string
	since     time.Time // when that value was first read
	changed   time.Time // the same, if it followed another or could not be read
	guarded   []volume.ID
}

func latest(times ...time.Time) time.Time { return slices.MaxFunc(times, time.Time.Compare) }

func (k *kept) silentFor() time.Duration { return time.Since(latest(k.heard, k.since)) }
func (k *kept) isQuiet() bool            { return k.silentFor() > v1alpha1.QuietAfter }

// generationOf is what a standby holds once it is settled, or nil.
func generationOf(v engine.Volume) *volume.Generation {
	if v.Volume == nil {
		return nil
	}
	if v.Standby.Applying {
		return v.Standby.Next
	}
	return v.Standby.Whole
}

func (s *Service) standbysByKey() map[string]engine.Volume {
	byKey := map[string]engine.Volume{}
	for _, v := range s.Engine.Standbys() {
		byKey[v.ID.Key()] = v
	}
	return byKey
}

// report publishes what has changed of the standbys that are assigned to this node.
func (s *Service) report(context.Context) time.Duration {
	s.mu.Lock()
	some := len(s.copies) > 0 || slices.ContainsFunc(slices.Collect(maps.Values(s.assigned)), s.isStandby)
	s.mu.Unlock()
	if !some {
		return sweepEvery
	}
	standbys := s.standbysByKey()
	s.mu.Lock()
	defer s.mu.Unlock()
	reports := map[string]v1alpha1.StandbyReport{}
	for pv, a := range s.assigned {
		if s.isStandby(a) {
			reports[pv] = s.reportOf(pv, a, generationOf(standbys[a.Volume.Key()]))
		}
	}
	for pv, k := range s.copies {
		if _, assigned := reports[pv]; !assigned {
			if delete(s.copies, pv); k.session != nil {
				k.session.end()
			}
		}
	}
	if !equality.Semantic.DeepEqual(reports, s.reported) {
		s.reported = reports
		s.Publish(func(status *v1alpha1.LocalPathNodeStatus) { status.Standbys = reports })
	}
	return time.Second / 2
}

// reportOf needs s.mu.
func (s *Service) reportOf(pv string, a *assigned, held *volume.Generation) v1alpha1.StandbyReport {
	k := s.keptOf(pv, a)
	r := v1alpha1.StandbyReport{Source: a.Volume, Token: a.Token, Quiet: k.isQuiet()}
	if k.refusal != nil {
		r.Refusal = fmt.Sprintf("%.500s", k.refusal.Error())
	}
	if r.Whole = held != nil && held.Token == a.Token && held.Source == a.Volume; !r.Whole || !r.Quiet {
		return r
	}
	// A driver that has never heard the primary cannot tell for how long that has run on.
	alive := cmp.Or(k.heard, k.since).Add(v1alpha1.PingInterval)
	if node := s.signs[a.primary]; node != nil {
		if node.changed.After(k.heard) {
			alive = latest(alive, node.changed.Add(leaseInterval))
		}
		r.Expired = min(k.silentFor(), time.Since(node.since)) > v1alpha1.ExpiredAfter &&
			slices.Contains(node.guarded, a.Volume)
	}
	r.Instant = metav1.NewTime(held.Time.Truncate(time.Second))
	r.LossSeconds = int64(math.Ceil(max(alive.Sub(held.Time), 0).Seconds()))
	return r
}

// listenForSigns reads the Lease of each primary's node that has missed a ping.
func (s *Service) listenForSigns(ctx context.Context) time.Duration {
	unheard := map[string]bool{}
	s.mu.Lock()
	for pv, k := range s.copies {
		if a := s.assigned[pv]; a != nil && k.silentFor() > v1alpha1.PingInterval*3/2 {
			unheard[a.primary] = true
		}
	}
	maps.DeleteFunc(s.signs, func(node string, _ *signs) bool { return !unheard[node] })
	s.mu.Unlock()
	for node := range unheard {
		if err := s.readSigns(ctx, node); err != nil {
			klog.V(1).InfoS("Cannot tell whether a primary's node lives", "node", node, "err", err)
		}
	}
	return v1alpha1.PingInterval
}

// readSigns takes a failure for a sign of life.
func (s *Service) readSigns(ctx context.Context, primary string) error {
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	s.mu.Lock()
	before := s.signs[primary]
	askGuarded := before != nil && time.Since(before.since) > v1alpha1.ExpiredAfter-apiTimeout
	s.mu.Unlock()
	var heartbeat string
	var guarded []volume.ID
	name, err := s.Peers.NodeName(ctx, primary)
	if err == nil && askGuarded {
		guarded, err = s.Cluster.Guarded(ctx, name)
	}
	if err == nil {
		heartbeat, err = s.Cluster.Heartbeat(ctx, name)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	now, node := time.Now(), s.signs[primary]
	if node == nil {
		node = &signs{heartbeat: heartbeat, since: now}
		s.signs[primary] = node
	}
	if node.guarded = guarded; err != nil || heartbeat != node.heartbeat {
		if node.heartbeat, node.since = heartbeat, now; err != nil || heartbeat != "" {
			node.changed = now
		}
	}
	return err
}
