package history

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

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
	final := claims.Final(claim)
	populated := final != name
	if populated {
		var err error
		if claim, err = s.client.Claims(final.Namespace).Get(ctx, final.Name); err != nil {
			return nil, volume.ErrRefused.Errorf("cannot read claim %s: %w", final, err)
		}
		name = final
	}
	policy := policyOf(request.Class.Parameters, nil, claim.Annotations, claims.IsEphemeral(claim))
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
		if b != nil && populated {
			err = fmt.Errorf("its populator would write over backup %s. Delete the claim, run `kubectl localpath "+
				"restore %s -n %s`, and apply it again", b.Point.ShortID(), name.Name, name.Namespace)
		}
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
			"To get it, run `kubectl localpath restore %s -n %s --at %s`", claim.Name, claim.Namespace,
			points[len(points)-1].ShortID())
		return nil, nil
	}
	point, err := from.choose(ctx, claim, points)
	if err != nil {
		return nil, err
	}
	b := from.content(point, points, progress)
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
