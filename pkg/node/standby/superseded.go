package standby

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

type stopper struct {
	*Service
	replaced map[volume.ID]bool
}

// stopSuperseded takes out of service the volumes whose place a failover has taken while this node was away. Package
// move then puts them in the trash. A kubelet that has yet to hear of it restarts containers, so this goes on for as
// long as they are mounted.
func (s *stopper) stopSuperseded(ctx context.Context) time.Duration {
	s.mu.Lock()
	ids := slices.Collect(maps.Keys(s.superseded))
	maps.DeleteFunc(s.replaced, func(id volume.ID, _ bool) bool { return !s.superseded[id] })
	s.mu.Unlock()
	delay := sweepEvery
	if len(ids) == 0 {
		return delay
	}
	targets, unknown := s.Engine.Targets(ids...)
	for _, id := range ids {
		v, err := s.Engine.Get(id)
		mounted, unmarked := len(targets[id]) > 0 || err == nil && unknown != nil, err == nil && !v.Diverged
		if !mounted && !unmarked {
			continue
		}
		if err != nil || unmarked {
			if !s.isReplaced(ctx, id) {
				continue
			}
			err = s.Engine.Supersede(id)
		}
		delay = time.Second
		if err = errors.Join(err, s.Engine.StopWriters(id)); err != nil {
			klog.V(1).InfoS("Cannot take a volume out of service yet", "volume", id, "err", err)
		}
	}
	return delay
}

// isReplaced is false of a volume that a person has put back in service. Without the API server the last answer holds.
func (s *stopper) isReplaced(ctx context.Context, id volume.ID) bool {
	timeout := 2 * apiTimeout
	if s.replaced[id] {
		timeout = time.Second
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	if pv, err := pvinfo.Find(ctx, s.Volumes, id); err == nil {
		s.replaced[id] = pv == nil
	}
	return s.replaced[id]
}
