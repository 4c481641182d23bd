package adopt

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/nodeexec"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// parallelReplacements is also how many claims can be Lost at once.
const parallelReplacements = 4

func (m *Migration) applyVolumes(ctx context.Context, volumes []*Volume, finished func(string, Outcome)) {
	var reporting sync.Mutex
	var replacements errgroup.Group
	replacements.SetLimit(parallelReplacements)
	for _, v := range volumes {
		if v.Status != Planned {
			continue
		}
		replacements.Go(func() error {
			if err := ctx.Err(); err != nil {
				return err
			}
			v.Reason = ""
			err := m.applyVolume(ctx, v)
			if err != nil && ctx.Err() != nil {
				return err
			}
			reporting.Lock()
			defer reporting.Unlock()
			v.end(err)
			finished(v.Name(), v.Outcome)
			return nil
		})
	}
	_ = replacements.Wait() // it fails only as ctx does
}

// applyVolume keeps the node's record for as long as any PV can name it: from before an adoption until after an undo.
func (m *Migration) applyVolume(ctx context.Context, v *Volume) (err error) {
	switch {
	case v.replacement != nil && m.Undo:
		err = m.grantHandback(ctx, v.replacement.Spec.New)
	case v.replacement != nil:
	case !m.Undo:
		v.replacement, err = m.beginAdoption(ctx, v)
	case v.handedBack != nil:
		if err = m.grantHandback(ctx, v.handedBack); err == nil {
			v.replacement, err = m.replacements().Begin(ctx, v1alpha1.OperationUndo, v.old, v.handedBack)
		}
	}
	if err != nil {
		return err
	}
	if v.replacement != nil {
		pv, err := m.replacements().Wait(ctx, v.replacement)
		refused := errors.As(err, new(pvswap.RefusalError))
		if m.Undo && (err == nil || refused) {
			m.revokeHandback(ctx, v.PV)
		}
		if !m.Undo && refused {
			return errors.Join(err, m.disown(ctx, v, volume.ID(v.replacement.Spec.New.Spec.CSI.VolumeHandle)))
		}
		if err != nil {
			return err
		}
		if pv.Spec.PersistentVolumeReclaimPolicy != v.old.Spec.PersistentVolumeReclaimPolicy &&
			pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimRetain {
			v.Reason = "its claim was deleted meanwhile, so PV " + v.PV + " is left as Retain, with its data"
		}
	}
	if m.Undo {
		return m.disown(ctx, v, v.disown)
	}
	return nil
}

func (m *Migration) beginAdoption(ctx context.Context, v *Volume) (*pvswap.Replacement, error) {
	answers, err := m.askToAdopt(ctx, v.via, v.adoption)
	if err != nil {
		return nil, err
	}
	if answers[0].Refusal != "" {
		return nil, errors.New(answers[0].Refusal)
	}
	if v.retain { // a replacement keeps the policy
		kept := v.old.DeepCopy()
		kept.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
		if kept, err = m.Kube.CoreV1().PersistentVolumes().Update(ctx, kept, metav1.UpdateOptions{}); err != nil {
			return nil, errors.Join(err, m.disown(ctx, v, answers[0].Volume.ID))
		}
		v.old = kept
	}
	pv, err := adopted(v.old, v.Node, answers[0].Volume, v.adoption.Size)
	if err != nil {
		return nil, err
	}
	return m.replacements().Begin(ctx, v1alpha1.OperationAdopt, v.old, pv)
}

// disown drops a record, unless another run has come to need it meanwhile.
func (m *Migration) disown(ctx context.Context, v *Volume, id volume.ID) error {
	store := m.replacements()
	if _, err := store.Replacements.Get(ctx, v.PV); !apierrors.IsNotFound(err) {
		return errors.Join(errors.New("the node's record stays, since the PV may be being replaced again"), err)
	}
	pv, err := store.Volumes.Get(ctx, v.PV)
	if err == nil && isOurs(pv) {
		return errors.New("the node's record stays, since the PV has been adopted again")
	}
	if err == nil || apierrors.IsNotFound(err) {
		err = nodeexec.RunWithin(ctx, m.Nodes, nodeTimeout, v.via, nil, nil, "disown", string(id))
	}
	if err != nil {
		return fmt.Errorf("the PV is its old provisioner's, but the driver's record stays until you run "+
			"`adopt --undo` for it: %w", err)
	}
	return nil
}

const controllerAccount = "localpath-csi-controller"

func grantName(pv string) string { return objectName("localpath-undo-", pv) }

// grantHandback lets the controller carry out one undo. The admission policy allows it no PV of another kind but
// one that a role names, by a resource that exists only for this. The controller can write no role.
// The role is cluster-wide, so that it outlasts an uninstall as the VolumeReplacement does.
func (m *Migration) grantHandback(ctx context.Context, pv *corev1.PersistentVolume) error {
	name, claim := grantName(pv.Name), ptr.Deref(pv.Spec.ClaimRef, corev1.ObjectReference{})
	meta := metav1.ObjectMeta{Name: name}
	role := &rbacv1.ClusterRole{ObjectMeta: meta, Rules: []rbacv1.PolicyRule{{
		APIGroups: []string{volume.DriverName}, Resources: []string{"handbacks"}, Verbs: []string{"create"},
		ResourceNames: []string{pv.Name, fmt.Sprintf("%s:%s:%s", pv.Name, claim.UID, location(pv))},
	}}}
	roles := m.Kube.RbacV1().ClusterRoles()
	_, err := roles.Create(ctx, role, metav1.CreateOptions{})
	if apierrors.IsAlreadyExists(err) {
		_, err = roles.Update(ctx, role, metav1.UpdateOptions{})
	}
	if err == nil {
		_, err = m.Kube.RbacV1().ClusterRoleBindings().Create(ctx, &rbacv1.ClusterRoleBinding{
			ObjectMeta: meta,
			RoleRef:    rbacv1.RoleRef{APIGroup: rbacv1.GroupName, Kind: "ClusterRole", Name: name},
			Subjects: []rbacv1.Subject{
				{Kind: rbacv1.ServiceAccountKind, Namespace: v1alpha1.Namespace, Name: controllerAccount},
			},
		}, metav1.CreateOptions{})
	}
	if kube.IgnoreExists(err) != nil {
		return fmt.Errorf("cannot let the controller make its old PV, which takes a cluster administrator: %w", err)
	}
	return nil
}

// revokeHandback reports no failure: a grant that stays allows only the PV that was asked for.
func (m *Migration) revokeHandback(ctx context.Context, pv string) {
	name := grantName(pv)
	_ = m.Kube.RbacV1().ClusterRoleBindings().Delete(ctx, name, metav1.DeleteOptions{})
	_ = m.Kube.RbacV1().ClusterRoles().Delete(ctx, name, metav1.DeleteOptions{})
}

func (m *Migration) replacements() pvswap.Store { return pvswap.New(m.API, v1alpha1.Namespace) }
