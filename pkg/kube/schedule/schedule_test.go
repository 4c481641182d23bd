package schedule

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"
)

func parse[T any](t *testing.T, text string) (parsed T) {
	t.Helper()
	if err := yaml.UnmarshalStrict([]byte(text), &parsed); err != nil {
		t.Fatal(err)
	}
	return parsed
}

// testCluster has nodes a and b in zone east, and c in zone west. The pod under test wants b.
func testCluster(t *testing.T, changeB, pods string) (Cluster, *corev1.Node) {
	var nodes []corev1.Node
	for _, labels := range []string{"host: a, zone: east", "host: b, zone: east", "host: c, zone: west"} {
		node := parse[corev1.Node](t, `{metadata: {labels: {`+labels+`}},
			status: {allocatable: {cpu: 2, pods: 3}, conditions: [{type: Ready, status: "True"}]}}`)
		node.Name = node.Labels["host"]
		nodes = append(nodes, node)
	}
	if err := yaml.UnmarshalStrict([]byte("{"+changeB+"}"), &nodes[1]); err != nil {
		t.Fatal(err)
	}
	namespaces := parse[[]corev1.Namespace](t, `[{metadata: {name: other, labels: {team: x}}}]`)
	return New(nodes, namespaces, parse[[]corev1.Pod](t, "["+pods+"]")), &nodes[1]
}

func dbOn(node string) string {
	return `{metadata: {name: db-` + node + `, labels: {app: db}}, spec: {nodeName: ` + node + `}},`
}

func rule(kind, key, rest string) string {
	return `affinity: {` + kind + `: {requiredDuringSchedulingIgnoredDuringExecution: [{topologyKey: ` + key + `, ` +
		rest + `}]}}`
}

const selectsDB = `labelSelector: {matchLabels: {app: db}}`

func spread(key, rest string) string {
	return `topologySpreadConstraints: [{topologyKey: ` + key + `, maxSkew: 1, whenUnsatisfiable: DoNotSchedule, ` +
		selectsDB + `, ` + rest + `}]`
}

func TestObstacles(t *testing.T) {
	const (
		tainted  = `spec: {taints: [{key: gpu, effect: NoSchedule}]}`
		cordoned = `spec: {unschedulable: true}`
		oneCPU   = `containers: [{resources: {requests: {cpu: 1}}}]`
		busy     = `{spec: {nodeName: b, containers: [{resources: {requests: {cpu: 1500m}}}]}`
		web      = `{metadata: {name: web}, spec: {nodeName: b, containers: [{ports: [{hostPort: 80, hostIP: ` +
			`10.0.0.1}]}]}}`
		foreignDB = `{metadata: {name: db, namespace: other, labels: {app: db}}, spec: {nodeName: b}}`
		notWest   = `nodeSelector: {zone: east}, `
	)
	for name, c := range map[string]struct{ spec, node, pods, want string }{
		"nothing":           {},
		"not ready":         {node: `status: {conditions: [{type: Ready, status: Unknown}]}`, want: "not ready"},
		"cordon":            {node: cordoned, want: "cordoned"},
		"cordon, tolerated": {spec: `tolerations: [{operator: Exists}]`, node: cordoned},
		"taint":             {node: tainted, want: "taint gpu:NoSchedule"},
		"taint, tolerated":  {spec: `tolerations: [{key: gpu}]`, node: tainted},
		"taint, preferred":  {node: `spec: {taints: [{key: gpu, effect: PreferNoSchedule}]}`},
		"nodeName":          {spec: `nodeName: a`, want: "nodeName is a"},
		"nodeName, taint":   {spec: `nodeName: b`, node: tainted},
		"nodeName, NoExecute": {
			spec: `nodeName: b`, node: `spec: {taints: [{key: gpu, effect: NoExecute}]}`, want: "taint",
		},
		"selector": {spec: `nodeSelector: {zone: west}`, want: "nodeSelector, zone=west,"},
		"node affinity": {
			spec: `affinity: {nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution: {nodeSelectorTerms: ` +
				`[{matchFields: [{key: metadata.name, operator: In, values: [a]}]}]}}}`, want: "node affinity",
		},
		"cpu":               {spec: oneCPU, pods: busy + "}", want: "requests 1 of cpu, and the node has 500m left"},
		"cpu of a finished": {spec: oneCPU, pods: busy + ", status: {phase: Succeeded}}"},
		"cpu of an init":    {spec: `initContainers: [{resources: {requests: {cpu: 3}}}]`, want: "3 of cpu"},
		"absent resource": {
			spec: `containers: [{resources: {requests: {example.com/gpu: 1}}}]`, want: "example.com/gpu",
		},
		"pod count": {pods: dbOn("b") + dbOn("b") + dbOn("b"), want: "limit of 3 pods"},
		"port": {
			spec: `containers: [{ports: [{hostPort: 80}]}]`, pods: web, want: "pod web has host port 80",
		},
		"port of a sidecar": {
			spec: `initContainers: [{restartPolicy: Always, ports: [{hostPort: 80}]}]`, pods: web, want: "host port 80",
		},
		"port, other protocol": {spec: `containers: [{ports: [{hostPort: 80, protocol: UDP}]}]`, pods: web},
		"port, other address":  {spec: `containers: [{ports: [{hostPort: 80, hostIP: 10.0.0.2}]}]`, pods: web},

		"anti-affinity": {
			spec: rule("podAntiAffinity", "zone", selectsDB), pods: dbOn("a"), want: "from pod db-a, on a",
		},
		"anti-affinity, apart":   {spec: rule("podAntiAffinity", "host", selectsDB), pods: dbOn("a")},
		"anti-affinity, foreign": {spec: rule("podAntiAffinity", "host", selectsDB), pods: foreignDB},
		"anti-affinity, namespaces": {
			spec: rule("podAntiAffinity", "host", selectsDB+`, namespaceSelector: {matchLabels: {team: x}}`),
			pods: foreignDB, want: "other/db",
		},
		"anti-affinity of another": {
			pods: `{metadata: {name: shy}, spec: {nodeName: a, ` + rule("podAntiAffinity", "zone", selectsDB) + `}}`,
			want: "anti-affinity of pod shy",
		},
		"affinity": {
			spec: rule("podAffinity", "host", selectsDB), pods: dbOn("a"), want: "no companion",
		},
		"affinity, met":             {spec: rule("podAffinity", "zone", selectsDB), pods: dbOn("a")},
		"affinity, first of a kind": {spec: rule("podAffinity", "host", selectsDB)},
		"affinity, to nobody": {
			spec: rule("podAffinity", "host", `labelSelector: {matchLabels: {app: web}}`), want: "no companion",
		},
		"affinity, with no such key": {spec: rule("podAffinity", "rack", selectsDB), want: "rack"},

		"spread":                 {spec: spread("zone", ""), pods: dbOn("a"), want: "skew of 2, and allows 1"},
		"spread, even":           {spec: spread("zone", ""), pods: dbOn("a") + dbOn("c")},
		"spread, no such key":    {spec: spread("rack", ""), want: "no such label"},
		"spread, selected nodes": {spec: notWest + spread("zone", ""), pods: dbOn("a")},
		"spread, all nodes": {
			spec: notWest + spread("zone", "nodeAffinityPolicy: Ignore"), pods: dbOn("a"), want: "skew of 2",
		},
		"spread, too few domains": {
			spec: spread("zone", "minDomains: 3"), pods: dbOn("a") + dbOn("c"), want: "skew of 2",
		},
		"spread, other revision": {spec: spread("zone", "matchLabelKeys: [revision]"), pods: dbOn("a")},
	} {
		t.Run(name, func(t *testing.T) {
			cluster, node := testCluster(t, c.node, c.pods)
			pod := parse[corev1.Pod](t, `{metadata: {name: new, labels: {app: db, revision: two}}, spec: {`+c.spec+`}}`)
			if got := cluster.Obstacle(&pod, node); !strings.Contains(got, c.want) || c.want == "" && got != "" {
				t.Errorf("got %q, want %q", got, c.want)
			}
		})
	}
}

func TestWithAndWithoutLeaveTheClusterAsItWas(t *testing.T) {
	before, node := testCluster(t, "", dbOn("b"))
	db, shy := before.pods["b"][0], parse[corev1.Pod](t, `spec: {`+rule("podAntiAffinity", "host", selectsDB)+`}`)
	gone := before.Without(db)
	back := gone.With(db, "b")
	if before.Obstacle(&shy, node) == "" || gone.Obstacle(&shy, node) != "" || back.Obstacle(&shy, node) == "" {
		t.Errorf("the node's pods are %v, then %v, then %v", before.pods, gone.pods, back.pods)
	}
}
