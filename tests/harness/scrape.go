package harness

import (
	"net"

	authenticationv1 "k8s.io/api/authentication/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// scrapeDriver reads the metrics of the node's driver from the node, with a token that may see claims.
// The API server's proxy would pass on no token.
func (n *Node) scrapeDriver() (string, error) {
	s := n.s
	bindings := s.Client.RbacV1().ClusterRoleBindings()
	binding, err := bindings.Create(s.Ctx, &rbacv1.ClusterRoleBinding{
		ObjectMeta: metav1.ObjectMeta{Name: s.Namespace + "-scraper"},
		RoleRef:    rbacv1.RoleRef{APIGroup: rbacv1.GroupName, Kind: "ClusterRole", Name: "system:monitoring"},
		Subjects:   []rbacv1.Subject{{Kind: rbacv1.ServiceAccountKind, Namespace: s.Namespace, Name: "default"}},
	}, metav1.CreateOptions{})
	if err == nil {
		s.Cleanup(func() { s.Must(bindings.Delete(s.Ctx, binding.Name, metav1.DeleteOptions{})) })
	} else if !apierrors.IsAlreadyExists(err) {
		return "", err
	}
	request, err := s.Client.CoreV1().ServiceAccounts(s.Namespace).CreateToken(s.Ctx, "default",
		&authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{Audiences: []string{DriverName}}},
		metav1.CreateOptions{})
	if err != nil {
		return "", err
	}
	return n.TryRun(`curl -sS --fail --max-time 30 --noproxy '*' --oauth2-bearer "$1" "http://$2/metrics"`,
		request.Status.Token, net.JoinHostPort(n.DriverPod().Status.PodIP, "9809"))
}
