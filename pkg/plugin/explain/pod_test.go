package explain

import (
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"
)

func TestEachObstacleIsToldOnce(t *testing.T) {
	const (
		cordoned = `unschedulable: true, taints: [{key: node.kubernetes.io/unschedulable, effect: NoSchedule}, ` +
			`{key: gpu, effect: NoSchedule}]`
		cordon = "that node is cordoned"
		taint  = "the pod does not tolerate its taint gpu:NoSchedule"
	)
	for name, c := range map[string]struct {
		pod, node string
		want      []string
	}{
		"a preference":     {node: `taints: [{key: gpu, effect: PreferNoSchedule}]`},
		"cordon and taint": {node: cordoned, want: []string{cordon, taint}},
		"both tolerated":   {pod: `tolerations: [{operator: Exists}]`, node: cordoned},
		"its own nodeName": {pod: `nodeName: a`, node: cordoned},
		"another nodeName": {pod: `nodeName: b`, node: cordoned, want: []string{"its nodeName is b"}},
		"a selector too": {
			pod: `nodeSelector: {zone: west}`, node: cordoned,
			want: []string{cordon, taint, "the pod's own nodeSelector, zone=west, excludes that node"},
		},
		"affinity": {
			pod: `affinity: {nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution: {
				nodeSelectorTerms: [{matchExpressions: [{key: zone, operator: Exists}]}]}}}`,
			want: []string{"the pod's own node affinity excludes that node"},
		},
	} {
		var objects struct {
			Pod  corev1.Pod
			Node corev1.Node
		}
		text := `{pod: {spec: {` + c.pod + `}},
			node: {metadata: {name: a}, spec: {` + c.node + `}, status: {conditions: [{type: Ready, status: "True"}]}}}`
		if err := yaml.UnmarshalStrict([]byte(text), &objects); err != nil {
			t.Fatalf("%s: %v", name, err)
		}
		var got []string
		for _, f := range obstacles(&objects.Pod, &objects.Node) {
			got = append(got, f.Cause)
		}
		if !slices.Equal(got, c.want) {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}
