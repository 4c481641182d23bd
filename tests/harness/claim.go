package harness

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/rand"
)

// ClassOption changes a StorageClass before it is created.
type ClassOption func(*storagev1.StorageClass)

// Parameters sets a class's parameters.
func Parameters(parameters map[string]string) ClassOption {
	return func(class *storagev1.StorageClass) { class.Parameters = parameters }
}

// Retain makes a class keep the data of deleted claims.
func Retain(class *storagev1.StorageClass) {
	class.ReclaimPolicy = new(corev1.PersistentVolumeReclaimRetain)
}

// CreateClass makes a class like the shipped one, and returns its name.
func (s *Scenario) CreateClass(options ...ClassOption) string {
	s.t.Helper()
	class := &storagev1.StorageClass{
		ObjectMeta:           metav1.ObjectMeta{Name: s.Namespace + "-" + rand.String(3)},
		Provisioner:          DriverName,
		VolumeBindingMode:    new(storagev1.VolumeBindingWaitForFirstConsumer),
		AllowVolumeExpansion: new(true),
	}
	for _, option := range options {
		option(class)
	}
	classes := s.Client.StorageV1().StorageClasses()
	_, err := classes.Create(s.Ctx, class, metav1.CreateOptions{})
	s.Must(err)
	s.Cleanup(func() { s.Must(classes.Delete(s.Ctx, class.Name, metav1.DeleteOptions{})) })
	return class.Name
}

// ClaimOption changes a claim before it is created.
type ClaimOption func(*corev1.PersistentVolumeClaim)

// Class sets a claim's class.
func Class(name string) ClaimOption {
	return func(claim *corev1.PersistentVolumeClaim) { claim.Spec.StorageClassName = &name }
}

// Size sets a claim's request, such as "10Mi".
func Size(size string) ClaimOption {
	return func(claim *corev1.PersistentVolumeClaim) {
		claim.Spec.Resources.Requests = corev1.ResourceList{corev1.ResourceStorage: resource.MustParse(size)}
	}
}

// Access sets a claim's access mode.
func Access(mode corev1.PersistentVolumeAccessMode) ClaimOption {
	return func(claim *corev1.PersistentVolumeClaim) {
		claim.Spec.AccessModes = []corev1.PersistentVolumeAccessMode{mode}
	}
}

// VolumeName makes a claim ask for one PV.
func VolumeName(pv string) ClaimOption {
	return func(claim *corev1.PersistentVolumeClaim) { claim.Spec.VolumeName = pv }
}

// SelectedNode chooses a claim's node as the scheduler would, so that it is provisioned with no pod.
func SelectedNode(node *Node) ClaimOption {
	return func(claim *corev1.PersistentVolumeClaim) {
		metav1.SetMetaDataAnnotation(&claim.ObjectMeta, "volume.kubernetes.io/selected-node", node.Name)
	}
}

// Annotated sets one of the driver's annotations, such as "backup".
func Annotated(name, value string) ClaimOption {
	return func(claim *corev1.PersistentVolumeClaim) {
		metav1.SetMetaDataAnnotation(&claim.ObjectMeta, DriverName+"/"+name, value)
	}
}

// NewClaim describes a ReadWriteOnce claim for 16Mi of the shipped class.
func NewClaim(name string, options ...ClaimOption) *corev1.PersistentVolumeClaim {
	claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Name: name}}
	defaults := []ClaimOption{Class(ShippedClass), Size("16Mi"), Access(corev1.ReadWriteOnce)}
	for _, option := range append(defaults, options...) {
		option(claim)
	}
	return claim
}

// CreateClaim creates a NewClaim.
func (s *Scenario) CreateClaim(name string, options ...ClaimOption) *corev1.PersistentVolumeClaim {
	s.t.Helper()
	claim, err := s.Client.CoreV1().PersistentVolumeClaims(s.Namespace).Create(s.Ctx, NewClaim(name, options...),
		metav1.CreateOptions{})
	s.Must(err)
	return claim
}

// Claim reads a claim.
func (s *Scenario) Claim(name string) *corev1.PersistentVolumeClaim {
	s.t.Helper()
	claim, err := s.Client.CoreV1().PersistentVolumeClaims(s.Namespace).Get(s.Ctx, name, metav1.GetOptions{})
	s.Must(err)
	return claim
}

// DeleteClaim deletes a claim and waits until it is gone, which takes its pods to be gone too.
func (s *Scenario) DeleteClaim(name string) {
	s.t.Helper()
	claims := s.Client.CoreV1().PersistentVolumeClaims(s.Namespace)
	s.Must(claims.Delete(s.Ctx, name, metav1.DeleteOptions{}))
	s.Eventually("claim "+name+" to go", func() error { return Gone(claims.Get(s.Ctx, name, metav1.GetOptions{})) })
}

// WaitBound waits until a claim is bound, and returns its PV.
func (s *Scenario) WaitBound(name string) *corev1.PersistentVolume {
	s.t.Helper()
	var pv string
	s.Eventually("claim "+name+" to bind", func() error {
		claim, err := s.Client.CoreV1().PersistentVolumeClaims(s.Namespace).Get(s.Ctx, name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		if claim.Status.Phase != corev1.ClaimBound {
			return fmt.Errorf("it is %s", claim.Status.Phase)
		}
		pv = claim.Spec.VolumeName
		return nil
	})
	return s.WaitPV(pv, corev1.VolumeBound)
}

// WaitPV waits until a PV is in a phase.
func (s *Scenario) WaitPV(name string, phase corev1.PersistentVolumePhase) (pv *corev1.PersistentVolume) {
	s.t.Helper()
	s.Eventually(fmt.Sprintf("PV %s to be %s", name, phase), func() (err error) {
		pv, err = s.Client.CoreV1().PersistentVolumes().Get(s.Ctx, name, metav1.GetOptions{})
		if err == nil && pv.Status.Phase != phase {
			return fmt.Errorf("it is %s", pv.Status.Phase)
		}
		return err
	})
	return pv
}

// PVs lists the PVs whose claims are, or were, in the scenario's namespace.
func (s *Scenario) PVs() []corev1.PersistentVolume {
	s.t.Helper()
	list, err := s.Client.CoreV1().PersistentVolumes().List(s.Ctx, metav1.ListOptions{})
	s.Must(err)
	return slices.DeleteFunc(list.Items, func(pv corev1.PersistentVolume) bool {
		return pv.Spec.ClaimRef == nil || pv.Spec.ClaimRef.Namespace != s.Namespace
	})
}
