package adopt

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/nodeexec"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const controllerAccount = "localpath-csi-controller"

func grantName(pv string) string { return objectName("localpath-undo-", pv) }

// grantHandback lets the controller carry out one undo. The admission policy allows it no hostPath or local PV but
// one that a role names, by a resource that exists only for this. The controller can write no role.
// It is the cluster's, so that it outlasts an uninstall as the VolumeReplacement does.
func (m *Migration) grantHandback(ctx context.Context, pv *corev1.PersistentVolume) error {
	name, claim := grantName(pv.Name), ptr.Deref(pv.Spec.ClaimRef, corev1.ObjectReference{})
	meta := metav1.ObjectMeta{Name: name}
	role := &rbacv1.ClusterRole{ObjectMeta: meta, Rules: []rbacv1.PolicyRule{{
		APIGroups: []string{volume.DriverName}, Resources: []string{"handbacks"}, Verbs: []string{"create"},
		ResourceNames: []string{
			pv.Name, fmt.Sprintf("%s:%s:%s", pv.Name, claim.UID, pvinfo.Path(pv)),
		},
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
				{Kind: rbacv1.ServiceAccountKind, Namespace: nodeexec.Namespace, Name: controllerAccount},
			},
		}, metav1.CreateOptions{})
	}
	if err != nil && !apierrors.IsAlreadyExists(err) {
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
