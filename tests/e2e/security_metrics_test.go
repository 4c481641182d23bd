//go:build e2e

package e2e

import (
	"fmt"
	"net"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

func TestOnlyAScraperSeesClaimsInTheMetrics(t *testing.T) {
	s := parallel(t)
	s.NeedLab("another cluster may have a NetworkPolicy")
	nodes := s.SharedNodes(2)
	s.CreateClaim("named", harness.SelectedNode(nodes[0]))
	// The usual charts of Prometheus give it the right that this role has.
	kubectl(s, "create", "serviceaccount", "prometheus", "--namespace", s.Namespace)
	kubectl(s, "create", "clusterrolebinding", s.Namespace, "--clusterrole=system:monitoring",
		"--serviceaccount="+s.Namespace+":prometheus")
	s.Cleanup(func() { kubectl(s, "delete", "clusterrolebinding", s.Namespace) })
	s.CreatePod("tenant", harness.On(nodes[0]))
	s.RunPod("prometheus", harness.On(nodes[1]), func(pod *corev1.Pod) { pod.Spec.ServiceAccountName = "prometheus" })
	s.WaitRunning("tenant")
	s.WaitBound("named")

	scrape := func(pod, address, token string) string {
		return s.Exec(pod, `wget -q -O - ${2:+--header "Authorization: Bearer $2"} "http://$1/metrics"`,
			net.JoinHostPort(address, "9809"), token)
	}
	token := func(account string, flags ...string) string {
		return kubectl(s, append([]string{"create", "token", account, "--namespace", s.Namespace}, flags...)...)
	}
	driver, claim := nodes[0].DriverPod().Status.PodIP, fmt.Sprintf(`claim="named",claim_namespace=%q`, s.Namespace)
	const audience = "--audience=localpath.csi"
	for pod, token := range map[string]string{"prometheus": "", "tenant": token("prometheus", audience)} {
		s.Eventually("pod "+pod+" to see the claim", func() error {
			if page := scrape(pod, driver, token); !strings.Contains(page, claim) {
				return fmt.Errorf("it is not among the page's %d bytes", len(page))
			}
			return nil
		})
	}
	// The refusal is remembered, so the one token that the API server has to judge goes first.
	for _, token := range []string{token("default", audience), ""} {
		page := scrape("tenant", driver, token)
		equal(t, "whether a tenant sees a claim", strings.Contains(page, "claim_namespace="), false)
		contains(t, "a tenant's page", page, "localpath_disk_free_bytes{")
	}
	controller := kubectl(s, "get", "pods", "--namespace", harness.DriverNamespace,
		"--selector=app.kubernetes.io/component=controller", "--output=jsonpath={.items[0].status.podIP}")
	equal(t, "whether the controller names a namespace",
		strings.Contains(scrape("tenant", controller, ""), s.Namespace), false)
}
