// Package movestore reads, starts and steers VolumeMoves, with no cache. The controller and the nodes carry a move
// out, so whoever has started one may go away. v1alpha1.MovePhase lists the states.
package movestore

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/retry"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// MaxVolumes is how many volumes can move together.
const MaxVolumes = 64

// Cancelled is the Reason of a move that a person has turned back.
const Cancelled = "it was cancelled"

// keepSeconds lets a command that was cut off still learn how its move ended.
const keepSeconds = 3600

// ErrCommitted is the answer to a Cancel that comes too late.
var ErrCommitted = errors.New("the claim is bound on the new node already: let the move end, and move it back. " +
	"If that node is gone for good, pass --force")

var errNegativeRate = errors.New("the rate is negative: use 0 for no limit")

// Store is a cluster's moves. An unknown name gives an error for which apierrors.IsNotFound holds.
type Store struct {
	Moves      kube.Operations[*v1alpha1.VolumeMove, *v1alpha1.VolumeMoveList]
	ConfigMaps kube.Operations[*corev1.ConfigMap, *corev1.ConfigMapList] // of the driver's namespace
}

// New gives the Store of the driver in a namespace.
func New(client *kube.Client, namespace string) Store {
	return Store{Moves: client.Moves(), ConfigMaps: client.ConfigMaps(namespace)}
}

// All lists the moves. With kube.ErrNotImported it gives those that it can.
func (s Store) All(ctx context.Context) ([]v1alpha1.VolumeMove, error) {
	incomplete := kube.CheckImported(ctx, s.ConfigMaps, v1alpha1.MoveConfigMapLabel)
	list, err := kube.ListAll(ctx, s.Moves)
	if err != nil {
		return nil, err
	}
	return list.Items, incomplete
}

// CheckIdle refuses a volume that is a source or a copy of a move under way, or may be.
func (s Store) CheckIdle(ctx context.Context, id volume.ID) error {
	moves, err := s.List(ctx)
	if i := slices.IndexFunc(moves, func(m Summary) bool { return m.Includes(id) }); i >= 0 {
		return volume.ErrRefused.Errorf("volume %s is in the move %s: let that end, or cancel it", id, moves[i].Name)
	}
	if err != nil {
		return volume.ErrRefused.Errorf("cannot tell whether a move needs volume %s: %w", id, err)
	}
	return nil
}

// Spec asks for a move.
type Spec struct {
	From, To       string                     // names of nodes
	Volumes        []*corev1.PersistentVolume // as they were read; they move together
	BytesPerSecond int64                      // for all of them together; 0 is no limit
	Force          bool                       // stop pods that nothing would make again

	Failover       v1alpha1.FailoverCause      // empty for an ordinary move
	MaxLossSeconds *int64                      // in a failover; with nil any whole standby will do
	Contents       map[string]v1alpha1.Content // in a failover, by PV
}

// Plan checks a Spec, and gives what is stored of its volumes.
func (s Spec) Plan() (*v1alpha1.MovePlan, error) {
	switch {
	case s.From == "" || s.To == "" || s.From == s.To:
		return nil, errors.New("a move takes two different nodes")
	case len(s.Volumes) == 0 || len(s.Volumes) > MaxVolumes:
		return nil, fmt.Errorf("%d volumes would move together: the limits are 1 and %d", len(s.Volumes), MaxVolumes)
	case s.BytesPerSecond < 0:
		return nil, errNegativeRate
	}
	plan := &v1alpha1.MovePlan{From: s.From}
	for _, pv := range s.Volumes {
		v := v1alpha1.MoveVolume{PV: pv.Name, UID: pv.UID, Source: pvinfo.ID(pv), Claim: pvinfo.Claim(pv)}
		if !v.Source.Valid() {
			return nil, fmt.Errorf("PV %s is not a volume of %s", pv.Name, volume.DriverName)
		}
		for _, other := range plan.Volumes {
			if other.Source == v.Source {
				return nil, fmt.Errorf("PVs %s and %s name one volume: delete one of them, under policy Retain",
					other.PV, pv.Name)
			}
		}
		if pv.Status.Phase == corev1.VolumeBound && pv.Spec.ClaimRef != nil {
			v.ClaimUID = pv.Spec.ClaimRef.UID
		}
		if v.Content = s.Contents[pv.Name]; v.Content == v1alpha1.ContentStandby {
			if a, current := pvinfo.Assignment(pv); current && a.Node == s.To {
				v.Token = a.Token
			}
		}
		if err := CheckContent(v, s.Failover); err != nil {
			return nil, err
		}
		plan.Volumes = append(plan.Volumes, v)
	}
	return plan, nil
}

// CheckContent refuses a volume of a plan whose content does not go with the kind of move.
func CheckContent(v v1alpha1.MoveVolume, failover v1alpha1.FailoverCause) error {
	switch {
	case failover == "" && (v.Content != "" || v.Token != ""):
		return fmt.Errorf("PV %s is given a content, which only a failover takes", v.PV)
	case failover != "" && v.Content == "":
		return fmt.Errorf("PV %s is given no content, which a failover needs", v.PV)
	case v.Content == v1alpha1.ContentStandby && v.Token == "":
		return fmt.Errorf("PV %s has no standby on the destination", v.PV)
	}
	return nil
}

// Begin asks for a move and gives its name. It fails if one of the PVs is in a move that has not ended.
func (s Store) Begin(ctx context.Context, spec Spec) (name string, err error) {
	plan, err := spec.Plan()
	if err != nil {
		return "", err
	}
	others, err := s.List(ctx)
	if err != nil {
		return "", err
	}
	for _, other := range others {
		for _, v := range plan.Volumes {
			if !other.Ended() && slices.Contains(other.PVs, v.PV) {
				return "", fmt.Errorf("PV %s is in %s, to node %s: let that end, or cancel it",
					v.PV, other.Name, other.To)
			}
		}
	}
	m := &v1alpha1.VolumeMove{Spec: v1alpha1.VolumeMoveSpec{
		Plan: plan, To: spec.To, BytesPerSecond: spec.BytesPerSecond, Force: spec.Force,
		Failover: spec.Failover, MaxLossSeconds: spec.MaxLossSeconds, TTLSecondsAfterFinished: new(int32(keepSeconds)),
	}}
	m.Name = "move-" + strings.ToLower(rand.Text()[:10])
	return m.Name, s.Moves.Create(ctx, m)
}

// Cancel has a move undone, or gives ErrCommitted. It does not wait. Success is final: the write fails if the move
// has changed since it was read, and makes the controller's commit fail likewise.
func (s Store) Cancel(ctx context.Context, name string) error {
	return s.change(ctx, name, func(m *v1alpha1.VolumeMove) error {
		if m.Status.Phase.Undoable() {
			m.Spec.Cancel = true
		} else if m.Status.Committed() && m.Status.UndoneIn == "" && m.Status.Phase != v1alpha1.MoveReverting {
			return ErrCommitted
		}
		return nil
	})
}

// Revert is Cancel that also turns a committed move back, if its destination has failed. Whatever a pod has
// written there is then only in that node's trash. A move whose destination works goes on.
func (s Store) Revert(ctx context.Context, name string) error {
	if err := s.Cancel(ctx, name); !errors.Is(err, ErrCommitted) {
		return err
	}
	return s.change(ctx, name, func(m *v1alpha1.VolumeMove) error {
		m.Spec.RevertRequested = metav1.NowMicro()
		return nil
	})
}

// SetRate changes the limit on a move's bytes per second. 0 lifts it.
func (s Store) SetRate(ctx context.Context, name string, bytesPerSecond int64) error {
	if bytesPerSecond < 0 {
		return errNegativeRate
	}
	return s.change(ctx, name, func(m *v1alpha1.VolumeMove) error {
		m.Spec.BytesPerSecond = bytesPerSecond
		return nil
	})
}

// DeleteEnded deletes a move that has ended, ahead of its time to live. One from a manifest has none, and stays.
func (s Store) DeleteEnded(ctx context.Context, name string) error {
	err := retry.RetryOnConflict(retry.DefaultRetry, func() error {
		m, err := s.Moves.Get(ctx, name)
		switch {
		case err != nil || m.Spec.TTLSecondsAfterFinished == nil:
			return err
		case m.Status.Phase != v1alpha1.MoveEnded:
			return fmt.Errorf("%s has not ended", name)
		}
		return s.Moves.Delete(ctx, m)
	})
	return kube.IgnoreNotFound(err)
}

func (s Store) change(ctx context.Context, name string, edit func(*v1alpha1.VolumeMove) error) error {
	return retry.RetryOnConflict(wait.Backoff{Steps: 20}, func() error {
		m, err := s.Moves.Get(ctx, name)
		if err != nil {
			return err
		}
		if err := edit(m); err != nil {
			return err
		}
		return s.Moves.Update(ctx, m)
	})
}
