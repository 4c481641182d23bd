package harness

import (
	authenticationv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
)

// PluginUser is the user name of every node plugin.
const PluginUser = "system:serviceaccount:" + DriverNamespace + ":" + DaemonSetName

// AsPlugin gives a client with a token like the one in the node's driver pod.
func (n *Node) AsPlugin() dynamic.Interface {
	s, pod := n.s, n.DriverPod()
	s.t.Helper()
	request, err := s.Client.CoreV1().ServiceAccounts(DriverNamespace).CreateToken(s.Ctx, pod.Spec.ServiceAccountName,
		&authenticationv1.TokenRequest{
			Spec: authenticationv1.TokenRequestSpec{
				BoundObjectRef: &authenticationv1.BoundObjectReference{
					APIVersion: "v1", Kind: "Pod", Name: pod.Name, UID: pod.UID,
				},
			},
		}, metav1.CreateOptions{})
	s.Must(err)
	config := rest.AnonymousClientConfig(s.adminConfig())
	config.BearerToken = request.Status.Token
	return s.clientOf(config)
}

// As gives a client that impersonates a user. With the zero value it is the administrator's.
func (s *Scenario) As(user rest.ImpersonationConfig) dynamic.Interface {
	s.t.Helper()
	config := s.adminConfig()
	config.Impersonate = user
	return s.clientOf(config)
}

func (s *Scenario) adminConfig() *rest.Config {
	config, err := clientcmd.BuildConfigFromFlags("", s.kubeconfig)
	s.Must(err)
	return config
}

func (s *Scenario) clientOf(config *rest.Config) dynamic.Interface {
	config.QPS = -1
	if s.lab != nil {
		config.Dial, config.Proxy = s.lab.dial, noProxy
	}
	client, err := dynamic.NewForConfig(config)
	s.Must(err)
	return client
}
