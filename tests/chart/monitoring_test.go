package chart

import (
	"encoding/json"
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

const chartDir = "../../deploy/chart"

var metricName = regexp.MustCompile(`localpath_\w+`)

func dashboardQueries(t *testing.T) (queries []string) {
	t.Helper()
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	testenv.Must(t, json.Unmarshal([]byte(read(t, chartDir+"/dashboard.json")), &dashboard))
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			queries = append(queries, target.Expr)
		}
	}
	if len(queries) == 0 {
		t.Fatal("the dashboard has no queries")
	}
	return queries
}

func TestTheDashboardAndTheAlertsNameOnlyDocumentedMetrics(t *testing.T) {
	page := read(t, "../../docs/monitoring.md")
	for _, file := range []string{"dashboard.json", "alerts.yaml"} {
		for _, name := range metricName.FindAllString(read(t, chartDir+"/"+file), -1) {
			if !strings.Contains(page, "`"+name+"`") {
				t.Errorf("%s uses %s, which docs/monitoring.md does not list", file, name)
			}
		}
	}
	selector := regexp.MustCompile(`(\w+)\{`)
	for _, query := range dashboardQueries(t) {
		for _, match := range selector.FindAllStringSubmatch(query, -1) {
			if !metricName.MatchString(match[1]) {
				t.Errorf("the dashboard uses %s, which is not the driver's", match[1])
			}
		}
	}
}

func TestPrometheusParsesTheDashboardsQueries(t *testing.T) {
	testenv.NeedProgram(t, "promtool")
	rules := []byte("groups:\n- name: dashboard\n  rules:\n")
	for i, query := range dashboardQueries(t) {
		query = strings.ReplaceAll(query, "$__rate_interval", "5m")
		rules = fmt.Appendf(rules, "  - {record: q%d, expr: %q}\n", i, query)
	}
	file := filepath.Join(t.TempDir(), "rules.yaml")
	testenv.Write(t, file, string(rules))
	testenv.Run(t, "promtool", "check", "rules", file)
}

func TestTheChartShipsTheDashboardUnchanged(t *testing.T) {
	testenv.NeedProgram(t, "helm")
	out, err := exec.CommandContext(t.Context(), "helm", "template", "localpath-csi", chartDir, "--namespace",
		"kube-system", "--set", "monitoring.dashboard=true", "--show-only", "templates/monitoring.yaml").Output()
	testenv.Must(t, err)
	var configMap corev1.ConfigMap
	testenv.Must(t, yaml.Unmarshal(out, &configMap))
	shipped := strings.TrimSpace(configMap.Data["localpath-csi.json"])
	if configMap.Labels["grafana_dashboard"] != "1" || shipped+"\n" != read(t, chartDir+"/dashboard.json") {
		t.Errorf("got %.500s", out)
	}
}
