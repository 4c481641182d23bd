package history

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	restoreAnnotation = volume.DriverName + "/restore"
	// A folder on a server that hangs gives no error of its own.
	listTimeout = 2 * time.Minute
)

// Plan implements engine.Restorer.
func (s *Service) Plan(ctx context.Context, request engine.Request) (engine.FindBackup, error) {
	name := request.Class.Claim
	claim := s.Watches.PendingClaim(name)
	if claim == nil || claims.VolumeName(claim) != request.Name {
		var err error
		if claim, err = s.client.Claims(name.Namespace).Get(ctx, name.Name); apierrors.IsNotFound(err) {
			return nil, nil
		} else if err != nil {
			return nil, volume.ErrOffline.Errorf("cannot read claim %s: %w", name, err)
		}
	}
	policy := policyOf(request.Class.Parameters, nil, claim.Annotations, isEphemeral(claim))
	if policy.RestoreProblem != nil {
		return nil, fmt.Errorf("claim %s gets no volume: %w", name, policy.RestoreProblem)
	}
	startsEmpty := claim.Annotations[volume.StartEmpty] == "true" && claim.Annotations[restoreAnnotation] == ""
	if policy.Restore == volume.RestoreNever || startsEmpty {
		return nil, nil
	}
	// A claim that names a source asks for that, unless the whole cluster is being brought back.
	always := policy.Restore == volume.RestoreLatest && request.Source.ID == ""
	return func(ctx context.Context, progress func(bytes, total int64)) (*engine.Backup, error) {
		b, err := s.findLatest(ctx, claim, always, func(p nodeapi.Progress) { progress(p.Bytes, p.Total) })
		if err != nil {
			return nil, volume.ErrRefused.Errorf("claim %s waits, since it may have a backup: %s. For a volume "+
				"without that, run `kubectl annotate pvc %s -n %s --overwrite %s=never`", name, err.Error(),
				name.Name, name.Namespace, restoreAnnotation)
		}
		return b, nil
	}, nil
}

func (s *Service) findLatest(
	ctx context.Context, claim *corev1.PersistentVolumeClaim, always bool, progress Progress,
) (*engine.Backup, error) {
	from, err := s.sourceOf(ctx, nodeapi.PointsQuery{Keeping: volume.Backups, Claim: claims.Key(claim)})
	if err != nil {
		return nil, err
	}
	points, err := from.allPoints(ctx)
	tell := func(reason, format string, args ...any) {
		s.raise(ctx, refOf(claim), corev1.EventTypeNormal, reason, fmt.Sprintf(format, args...))
	}
	switch {
	case err != nil:
		return nil, err
	case len(points) == 0:
		tell(volume.EventNoBackup, "The claim has never had a backup, so nothing is restored")
		return nil, nil
	case !always && points[len(points)-1].Cluster == from.worker.Cluster:
		tell(volume.EventNotRestored, "The claim's last backup is this cluster's own, so nothing is restored. "+
			"To get it, run `kubectl localpath restore %s -n %s`", claim.Name, claim.Namespace)
		return nil, nil
	}
	point, err := from.newestComplete(ctx, points)
	if err == nil {
		point, err = s.agree(claim, point, points)
	}
	if err != nil {
		return nil, err
	}
	b := from.content(point, progress)
	b.Done = func() {
		tell(volume.EventRestored, "The claim has its backup %s of %s, with %s", point.ShortID(),
			point.Time.Format(time.RFC3339), volume.FormatBytes(point.Bytes))
	}
	return b, nil
}

// allPoints fails if any cannot be read, since that may be the newest.
func (from source) allPoints(ctx context.Context) ([]volume.Point, error) {
	silence := fmt.Errorf("its repository has not answered in %v", listTimeout)
	ctx, cancel := context.WithTimeoutCause(ctx, listTimeout, silence)
	defer cancel()
	listings, err := from.list(ctx)
	if err != nil || len(listings) == 0 {
		return nil, err
	}
	if problem := cmp.Or(listings[0].Problem, cmp.Or(listings[0].Damage...)); problem != "" {
		return nil, errors.New(problem)
	}
	return listings[0].Points, nil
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
