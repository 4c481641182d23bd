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

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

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
	if k.ran.After(k.heard) {
		alive = latest(alive, k.ran.Add(leaseInterval))
	}
	if node := s.signs[a.primary]; node != nil {
		r.Expired = min(k.silentFor(), time.Since(node.since)) > v1alpha1.ExpiredAfter &&
			slices.Contains(node.guarded, a.Volume)
	}
	r.Instant = metav1.NewTime(held.Time.Truncate(time.Second))
	r.LossSeconds = int64(math.Ceil(max(alive.Sub(held.Time), 0).Seconds()))
	return r
}
