package history

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

var errNotBound = errors.New("it is bound to no claim")

// member is a volume with its claim, as the API server has that now. Only such a volume writes to a claim's repository.
type member struct {
	engine.Volume
	claim    *corev1.PersistentVolumeClaim
	plan     volume.Plan
	shared   bool
	optedOut bool  // its class or its claim says never
	away     error // why the engine does not have the volume
}

func idsOf(group []member) (ids []volume.ID) {
	for _, m := range group {
		ids = append(ids, m.ID)
	}
	return ids
}

func (s *Service) resolve(ctx context.Context, id volume.ID, keeping volume.Keeping) (member, error) {
	v, err := s.Engine.Get(id)
	if err != nil {
		return member{}, err
	}
	m, err := s.resolveClaim(ctx, v.Claim, keeping)
	if errors.Is(err, errNotBound) || err == nil && (m.away != nil || m.ID != id) {
		return member{}, volume.ErrRefused.Errorf("volume %s is left alone, since %w", id, errNotBound)
	}
	return m, err
}

// resolveClaim gives errNotBound unless the claim has a volume of this node.
func (s *Service) resolveClaim(ctx context.Context, name volume.Claim, keeping volume.Keeping) (m member, err error) {
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	if name == (volume.Claim{}) {
		return m, errNotBound
	}
	var pv *corev1.PersistentVolume
	if m.claim, err = s.client.Claims(name.Namespace).Get(ctx, name.Name); err == nil && m.claim.Spec.VolumeName != "" {
		pv, err = s.client.Volumes().Get(ctx, m.claim.Spec.VolumeName)
	}
	if err != nil && !apierrors.IsNotFound(err) {
		return m, fmt.Errorf("cannot read claim %s and its PV: %w", name, err)
	}
	if err != nil || pv == nil || pvinfo.ID(pv) == "" || pv.Spec.ClaimRef == nil ||
		pv.Spec.ClaimRef.UID != m.claim.UID {
		return m, errNotBound
	}
	if pinned := pvinfo.PinnedTo(pv); pinned != "" && pinned != volume.TopologyValue(s.node) {
		return m, errNotBound
	}
	m.shared = pvinfo.Shared(pv)
	var recorded map[string]string
	if m.Volume, m.away = s.Engine.Get(pvinfo.ID(pv)); m.away == nil {
		recorded = m.Parameters
	}
	class, known := s.Watches.Class(claims.ClassName(m.claim))
	if !known {
		return m, volume.ErrBusy.Errorf("the driver has yet to read the classes: try again")
	}
	parameters := parametersOf(recorded, class, claims.IsEphemeral(m.claim))
	m.plan = volume.PolicyOf(parameters, m.claim.Annotations).Of(keeping)
	set := cmp.Or(m.claim.Annotations[volume.DriverName+"/"+string(keeping)], parameters[string(keeping)]) != ""
	m.optedOut = m.plan.Schedule.Never() && (set || claims.IsEphemeral(m.claim))
	return m, nil
}

// groupOf gives the leader, and the claims that pods use together with it or with one of those.
func (s *Service) groupOf(ctx context.Context, leader member, keeping volume.Keeping) ([]member, error) {
	if leader.ID.Shared() {
		return aloneOnShare(leader, keeping)
	}
	namespace := leader.claim.Namespace
	together, err := s.claimsOfPods(ctx, namespace)
	if err != nil {
		return nil, err
	}
	if !slices.ContainsFunc(together, func(names []string) bool { return slices.Contains(names, leader.claim.Name) }) {
		together = append(together, leader.History.Last(keeping).Group) // its pod is stopped, and will be back
	}
	group, seen := []member{leader}, map[string]bool{leader.claim.Name: true}
	for i := 0; i < len(group); i++ {
		for _, name := range namesBeside(together, group[i].claim.Name) {
			if seen[name] {
				continue
			}
			seen[name] = true
			m, err := s.resolveClaim(ctx, volume.Claim{Namespace: namespace, Name: name}, keeping)
			if errors.Is(err, errNotBound) || err == nil && (m.shared || !m.joins(leader)) {
				continue
			}
			if err = cmp.Or(err, m.away); err != nil {
				return nil, fmt.Errorf("claim %s is captured together with this one: %w", name, err)
			}
			group = append(group, m)
		}
	}
	return group, nil
}

// aloneOnShare is the group of a shared volume. No pause could hold its writers together with another's.
func aloneOnShare(m member, keeping volume.Keeping) ([]member, error) {
	if keeping == volume.Snapshots {
		return nil, volume.ErrRefused.Errorf("claim %s is shared, and so has no scheduled snapshots, which one node "+
			"keeps: use a backup, or a VolumeSnapshot", claims.Key(m.claim))
	}
	return []member{m}, nil
}

// joins is true of each claim with a schedule. Beside a leader without one, it is also of all that do not say never.
func (m member) joins(leader member) bool {
	return !m.plan.Schedule.Never() || leader.plan.Schedule.Never() && !m.optedOut
}

func namesBeside(together [][]string, name string) (beside []string) {
	for _, names := range together {
		if slices.Contains(names, name) {
			beside = append(beside, names...)
		}
	}
	return beside
}

// claimsOfPods gives the claims' names for each pod of this node that has not ended.
func (s *Service) claimsOfPods(ctx context.Context, namespace string) (together [][]string, _ error) {
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	pods, err := s.client.Pods(namespace).List(ctx, metav1.ListOptions{FieldSelector: "spec.nodeName=" + s.node})
	if err != nil {
		return nil, fmt.Errorf("cannot list the pods of namespace %s: %w", namespace, err)
	}
	for i := range pods.Items {
		if pod := &pods.Items[i]; !schedule.Finished(pod) {
			together = append(together, claims.Of(pod))
		}
	}
	return together, nil
}
