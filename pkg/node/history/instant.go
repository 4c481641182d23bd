package history

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// choose gives the Point with which a new claim fits the others of its group.
func (from source) choose(
	ctx context.Context, claim *corev1.PersistentVolumeClaim, points []volume.Point,
) (volume.Point, error) {
	sibling, instant, err := from.restoredSibling(ctx)
	if err != nil {
		return volume.Point{}, err
	}
	if sibling != "" {
		if i := slices.IndexFunc(points, func(p volume.Point) bool { return p.Time.Equal(instant) }); i >= 0 {
			return points[i], nil
		}
		return volume.Point{}, fmt.Errorf("claim %s of its group has been restored to %s, and this one's backup of "+
			"that instant is gone: delete both claims, and make them again", sibling, instant.Format(time.RFC3339))
	}
	point, err := from.newestComplete(ctx, points)
	if err != nil {
		return point, err
	}
	return from.agree(claim, point, points)
}

// restoredSibling finds a claim of the group that this node has restored, and that has had no backup since.
func (from source) restoredSibling(ctx context.Context) (name string, instant time.Time, _ error) {
	for _, v := range from.Engine.List() {
		if v.Claim.Namespace != from.claim.Namespace || v.Claim == from.claim || !v.History.Backups.Time.IsZero() ||
			!slices.Contains(v.History.Restored.Group, from.claim.Name) {
			continue
		}
		claim, err := from.client.Claims(v.Claim.Namespace).Get(ctx, v.Claim.Name)
		if kube.IgnoreNotFound(err) != nil {
			return "", instant, fmt.Errorf("cannot read claim %s: %w", v.Claim, err)
		}
		if err == nil && claim.DeletionTimestamp == nil &&
			(claim.Spec.VolumeName == v.Name || claims.VolumeName(claim) == v.Name) {
			return claim.Name, v.History.Restored.Time, nil
		}
	}
	return "", instant, nil
}

// newestComplete passes over a Point that some claim of its group lacks, as when a node was lost between their
// snapshots.
func (from source) newestComplete(ctx context.Context, points []volume.Point) (volume.Point, error) {
	others := map[string][]volume.Point{from.claim.Name: points}
	for _, point := range slices.Backward(points) {
		complete := true
		for _, name := range point.Group {
			if _, listed := others[name]; !listed {
				other := from
				other.claim.Name = name
				found, err := other.allPoints(ctx)
				if err != nil {
					return point, fmt.Errorf("claim %s was backed up together with it: %w", name, err)
				}
				others[name] = found
			}
			complete = complete && completes(others[name], point)
		}
		if complete {
			return point, nil
		}
	}
	return volume.Point{}, fmt.Errorf("it was backed up together with other claims, and has no instant in common "+
		"with them: see `kubectl localpath backups -n %s`", from.claim.Namespace)
}

// completes reports whether another claim of a Point's group has that instant, has no Points at all, or has left the
// group since. What another cluster has made meanwhile says nothing of that.
func completes(theirs []volume.Point, point volume.Point) bool {
	return len(theirs) == 0 || slices.ContainsFunc(theirs, func(p volume.Point) bool {
		left := p.Time.After(point.Time) && p.Cluster == point.Cluster && !slices.Contains(p.Group, point.Claim.Name)
		return left || p.Time.Equal(point.Time)
	})
}

// choice is the instant that a Pending claim is to get.
type choice struct {
	claim      volume.Claim
	time, made time.Time
}

// agree gives the claims of a group one instant, even if their cluster is still alive and makes another meanwhile.
func (s *Service) agree(
	claim *corev1.PersistentVolumeClaim, newest volume.Point, points []volume.Point,
) (volume.Point, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	maps.DeleteFunc(s.chosen, func(uid types.UID, c choice) bool {
		pending := s.Watches.PendingClaim(c.claim)
		return pending == nil || pending.UID != uid
	})
	if c, chosen := s.chosen[claim.UID]; chosen {
		if i := slices.IndexFunc(points, func(p volume.Point) bool { return p.Time.Equal(c.time) }); i >= 0 {
			return points[i], nil
		}
		if c.time.After(points[len(points)-1].Time) && time.Since(c.made) < listTimeout {
			return newest, errors.New("another claim of its pod has just found a newer one")
		}
	}
	for _, name := range newest.Group {
		other := volume.Claim{Namespace: claim.Namespace, Name: name}
		if pending := s.Watches.PendingClaim(other); pending != nil {
			s.chosen[pending.UID] = choice{other, newest.Time, time.Now()}
		}
	}
	return newest, nil
}
