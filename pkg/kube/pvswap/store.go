// Package pvswap replaces a PersistentVolume under the same name and claimRef, since a PV's source and affinity
// cannot be edited. The claim is never deleted, and no step lets a provisioner erase the data.
//
// A VolumeReplacement records the work; v1alpha1.ReplacementPhase lists its states. The plugin calls Begin and Wait.
// The controller calls Advance, which is Remove and then Create. A move calls Lock, and drives those halves itself.
// Each can be stopped anywhere and called again. While a PV is not as its user left it, it is "held": its policy is
// Retain, and its replacement has a finalizer.
package pvswap

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
)

// Replacement is the record of one PV's replacement.
type Replacement = v1alpha1.VolumeReplacement

// ErrUnreadable marks a replacement that this version cannot carry out. It is left as it is.
var ErrUnreadable = errors.New("cannot carry out VolumeReplacement")

// Store is what a replacement touches.
type Store struct {
	Replacements kube.Operations[*Replacement, *v1alpha1.VolumeReplacementList]
	ConfigMaps   kube.Operations[*corev1.ConfigMap, *corev1.ConfigMapList] // of the driver's namespace
	Volumes      kube.Objects[*corev1.PersistentVolume]
	Claims       func(namespace string) kube.Objects[*corev1.PersistentVolumeClaim]
	Moves        kube.Objects[*v1alpha1.VolumeMove]
}

// New gives the Store of the driver in a namespace.
func New(client *kube.Client, namespace string) Store {
	return Store{
		Replacements: client.Replacements(), ConfigMaps: client.ConfigMaps(namespace),
		Volumes: client.Volumes(), Moves: client.Moves(),
		Claims: func(namespace string) kube.Objects[*corev1.PersistentVolumeClaim] { return client.Claims(namespace) },
	}
}

// Active gives the replacements that the controller has yet to finish or refuse, by PV.
func (s Store) Active(ctx context.Context) (map[string]*Replacement, error) {
	incomplete := kube.CheckImported(ctx, s.ConfigMaps, v1alpha1.ReplacementConfigMapLabel)
	list, err := kube.ListAll(ctx, s.Replacements)
	if err := cmp.Or(err, incomplete); err != nil {
		return nil, err
	}
	active := map[string]*Replacement{}
	for i := range list.Items {
		r := &list.Items[i]
		if err := checkReadable(r); err != nil && !errors.Is(err, ErrUnreadable) {
			return nil, err
		}
		if r.Active() {
			active[r.Name] = r
		}
	}
	return active, nil
}

// load gives ErrUnreadable for what a later release or a person's edit has left.
func (s Store) load(ctx context.Context, pv string) (*Replacement, error) {
	r, err := s.Replacements.Get(ctx, pv)
	if err != nil {
		return nil, err
	}
	if len(r.Status.Conditions) == 0 {
		importing, err := kube.Importing(ctx, s.ConfigMaps, v1alpha1.ReplacementConfigMapLabel, r)
		if err != nil || importing {
			return nil, cmp.Or(err, error(WaitError("for the replacement of PV "+pv+" to be imported")))
		}
	}
	r.Status.Phase = cmp.Or(r.Status.Phase, v1alpha1.ReplacementRequested)
	if err := checkReadable(r); err != nil {
		return nil, err
	}
	return r, nil
}

// checkReadable gives ErrUnreadable for a replacement that can be passed over. One that has changed its PV cannot.
func checkReadable(r *Replacement) error {
	err := errors.New("it does not describe the PV that it is named for")
	if r.Spec.Old != nil && r.Spec.New != nil && r.Name == r.Spec.Old.Name {
		err = checkPair(r.Spec.Old, r.Spec.New)
	}
	switch {
	case err == nil:
		return nil
	case slices.Contains(r.Finalizers, v1alpha1.InProgressFinalizer):
		return fmt.Errorf("VolumeReplacement %s is half done and damaged (%w): repair it with `kubectl edit`",
			r.Name, err)
	}
	return fmt.Errorf("%w %s: %w", ErrUnreadable, r.Name, err)
}

// Enter records a phase. The refusal is empty for any but v1alpha1.ReplacementRefused.
func (s Store) Enter(ctx context.Context, r *Replacement, phase v1alpha1.ReplacementPhase, refusal string) error {
	r.Status.Phase = phase
	failed := v1alpha1.Condition(v1alpha1.ConditionFailed, refusal != "", string(phase), refusal)
	meta.SetStatusCondition(&r.Status.Conditions, failed)
	return s.Replacements.UpdateStatus(ctx, r)
}

// protect stores the spec, and keeps the replacement from being deleted. It comes before the first change to the PV.
func (s Store) protect(ctx context.Context, r *Replacement) error {
	kube.SetInProgress(r, true)
	return s.Replacements.Update(ctx, r)
}

func (s Store) unprotect(ctx context.Context, r *Replacement) error {
	if !kube.SetInProgress(r, false) {
		return nil
	}
	return s.Replacements.Update(ctx, r)
}

func (s Store) delete(ctx context.Context, r *Replacement) error {
	err := s.unprotect(ctx, r)
	if err == nil {
		err = s.Replacements.Delete(ctx, r)
	}
	return kube.IgnoreNotFound(err)
}

// refuse gives the RefusalError once it is recorded. The replacement stays until its requester has read that.
func (s Store) refuse(ctx context.Context, r *Replacement, reason string) error {
	if err := s.Enter(ctx, r, v1alpha1.ReplacementRefused, reason); err != nil {
		return err
	}
	return cmp.Or(s.unprotect(ctx, r), refusalOf(r))
}

func refusalOf(r *Replacement) error {
	failed := meta.FindStatusCondition(r.Status.Conditions, v1alpha1.ConditionFailed)
	return RefusalError(ptr.Deref(failed, metav1.Condition{}).Message)
}
