package pvswap

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
)

const (
	pvName    = "pvc-1"
	claimName = "data"
)

var errStopped = errors.New("stopped")

// world is an API server with one PV and its claim, and the controllers that act on them. It fails
// the test if a provisioner would erase the data. The cluster tests run the same steps on a real one.
type world struct {
	t            *testing.T
	replacements replacements
	volumes      *store[*corev1.PersistentVolume]
	claims       *store[*corev1.PersistentVolumeClaim]
	serial       int

	calls  int
	at     int    // the call, from 1, at which one of these happens
	before func() // runs just before it
	lose   string // "request" or "answer"
	eager  bool   // the controllers act after every call, and not only when the caller waits
	// mayErase is set if the user deletes the claim while its PV has the user's own policy.
	mayErase bool
}

type object[T any] interface {
	metav1.Object
	DeepCopy() T
}

type store[T object[T]] struct {
	w     *world
	items map[string]T
}

func (w *world) call(do func() error) error {
	w.calls++
	now := w.calls == w.at
	if now && w.before != nil {
		w.before()
	}
	if now && w.lose == "request" {
		return errStopped
	}
	err := do()
	if w.eager {
		w.settle()
	}
	if now && w.lose == "answer" {
		return errStopped
	}
	return err
}

func (s *store[T]) put(o T) {
	s.w.serial++
	o.SetResourceVersion(strconv.Itoa(s.w.serial))
	if o.GetUID() == "" {
		o.SetUID(types.UID("uid-" + o.GetResourceVersion()))
	}
	s.items[o.GetName()] = o
	if o.GetDeletionTimestamp() != nil && len(o.GetFinalizers()) == 0 {
		delete(s.items, o.GetName())
	}
}

func (s *store[T]) current(o T) (T, error) {
	found, exists := s.items[o.GetName()]
	if !exists {
		return found, apierrors.NewNotFound(schema.GroupResource{}, o.GetName())
	}
	if found.GetUID() != o.GetUID() || found.GetResourceVersion() != o.GetResourceVersion() {
		return found, apierrors.NewConflict(schema.GroupResource{}, o.GetName(), errors.New("changed"))
	}
	return found, nil
}

func (s *store[T]) Get(_ context.Context, name string) (found T, err error) {
	err = s.w.call(func() error {
		stored, exists := s.items[name]
		if !exists {
			return apierrors.NewNotFound(schema.GroupResource{}, name)
		}
		found = stored.DeepCopy()
		return nil
	})
	return found, err
}

func (s *store[T]) Create(_ context.Context, o T) error {
	return s.w.call(func() error {
		if _, exists := s.items[o.GetName()]; exists {
			return apierrors.NewAlreadyExists(schema.GroupResource{}, o.GetName())
		}
		s.put(o.DeepCopy())
		return nil
	})
}

func (s *store[T]) Update(_ context.Context, o T) error {
	return s.w.call(func() error {
		_, err := s.current(o)
		if err == nil {
			s.put(o.DeepCopy())
			o.SetResourceVersion(strconv.Itoa(s.w.serial))
		}
		return err
	})
}

func (s *store[T]) Delete(_ context.Context, o T) error {
	return s.w.call(func() error {
		found, err := s.current(o)
		if err == nil {
			found.SetDeletionTimestamp(new(metav1.Now()))
			s.put(found)
		}
		return err
	})
}

func size(text string) corev1.ResourceList {
	return corev1.ResourceList{corev1.ResourceStorage: resource.MustParse(text)}
}

// newWorld has a bound CSI PV with policy Delete, which is the case with most finalizers and most to lose.
func newWorld(t *testing.T) *world {
	w := &world{t: t}
	w.replacements = replacements{&store[*Replacement]{w, map[string]*Replacement{}}}
	w.volumes = &store[*corev1.PersistentVolume]{w, map[string]*corev1.PersistentVolume{}}
	w.claims = &store[*corev1.PersistentVolumeClaim]{w, map[string]*corev1.PersistentVolumeClaim{}}
	w.createClaim()
	w.volumes.put(&corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: pvName},
		Spec: corev1.PersistentVolumeSpec{
			Capacity: size("1Gi"),
			ClaimRef: &corev1.ObjectReference{
				Namespace: "shop", Name: claimName, UID: w.claim().UID,
			},
			PersistentVolumeReclaimPolicy: corev1.PersistentVolumeReclaimDelete,
			PersistentVolumeSource: corev1.PersistentVolumeSource{
				CSI: &corev1.CSIPersistentVolumeSource{VolumeHandle: "old"},
			},
		},
	})
	w.settle()
	return w
}

func (w *world) createClaim() {
	w.claims.put(&corev1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: claimName},
		Spec: corev1.PersistentVolumeClaimSpec{
			VolumeName: pvName, Resources: corev1.VolumeResourceRequirements{Requests: size("1Gi")},
		},
		Status: corev1.PersistentVolumeClaimStatus{Capacity: size("1Gi")},
	})
}

func (w *world) pv() *corev1.PersistentVolume         { return w.volumes.items[pvName] }
func (w *world) claim() *corev1.PersistentVolumeClaim { return w.claims.items[claimName] }

func (w *world) cluster() Store {
	return Store{
		Replacements: w.replacements, Volumes: w.volumes,
		Claims: func(string) kube.Objects[*corev1.PersistentVolumeClaim] { return w.claims },
	}
}

// replacements writes the status and the rest apart, as the API server does.
type replacements struct{ *store[*Replacement] }

func (s replacements) Update(ctx context.Context, r *Replacement) error {
	sent := r.DeepCopy()
	if stored := s.items[r.Name]; stored != nil {
		sent.Status = stored.Status
	}
	defer func() { r.ResourceVersion = sent.ResourceVersion }()
	return s.store.Update(ctx, sent)
}

func (s replacements) UpdateStatus(ctx context.Context, r *Replacement) error {
	sent := r.DeepCopy()
	if stored := s.items[r.Name]; stored != nil {
		sent.Spec, sent.Finalizers = stored.Spec, stored.Finalizers
	}
	defer func() { r.ResourceVersion = sent.ResourceVersion }()
	return s.store.Update(ctx, sent)
}

func (replacements) List(context.Context, metav1.ListOptions) (*v1alpha1.VolumeReplacementList, error) {
	return nil, errors.ErrUnsupported
}

// settle does what the controller manager and the provisioner would.
func (w *world) settle() {
	pv, claim := w.pv().DeepCopy(), w.claim().DeepCopy()
	if pv != nil {
		w.syncPV(pv, claim)
		if !equality.Semantic.DeepEqual(pv, w.pv()) {
			w.volumes.put(pv)
		}
	}
	phase := corev1.ClaimLost
	if w.pv() != nil && pv.Status.Phase == corev1.VolumeBound {
		phase = corev1.ClaimBound
	}
	// A Lost claim is looked at again only when it changes.
	if claim != nil && claim.Status.Phase != phase &&
		(claim.Status.Phase != corev1.ClaimLost || claim.Annotations[v1alpha1.ReboundToAnnotation] == string(pv.UID)) {
		claim.Status.Phase = phase
		w.claims.put(claim)
	}
}

func (w *world) syncPV(pv *corev1.PersistentVolume, claim *corev1.PersistentVolumeClaim) {
	switch {
	case pv.Spec.ClaimRef == nil:
		pv.Status.Phase = corev1.VolumeAvailable
	case claim != nil && claim.UID == pv.Spec.ClaimRef.UID:
		pv.Status.Phase = corev1.VolumeBound
	default:
		pv.Status.Phase = corev1.VolumeReleased
	}
	erases := pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete
	if erases && pv.Status.Phase == corev1.VolumeReleased && !w.mayErase {
		w.t.Fatalf("the data was erased after call %d", w.calls)
	}
	keep := func(finalizer string, add, remove bool) {
		if remove {
			pv.Finalizers = slices.DeleteFunc(pv.Finalizers, func(f string) bool { return f == finalizer })
		} else if add && !slices.Contains(pv.Finalizers, finalizer) {
			pv.Finalizers = append(pv.Finalizers, finalizer)
		}
	}
	alive, bound := pv.DeletionTimestamp == nil, pv.Status.Phase == corev1.VolumeBound
	keep(ProtectionFinalizer, alive, !alive && !bound)
	keep(ProvisionerFinalizer, alive && bound, !erases)
}
