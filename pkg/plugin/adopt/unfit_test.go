package adopt

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
)

// unfitBases are nodes that refuse every adoption: as unfit under these bases, and as missing under others.
type unfitBases []string

func (u unfitBases) Run(_ context.Context, _ string, stdin, answer any, _ ...string) error {
	var answers []nodeapi.Adopted
	asked, _ := stdin.([]nodeapi.Adoption)
	for _, a := range asked {
		if !a.DryRun {
			panic("a plan must change nothing")
		}
		unfit := slices.ContainsFunc(u, func(base string) bool { return strings.HasPrefix(a.Path, base+"/") })
		answers = append(answers, nodeapi.Adopted{Refusal: "no " + a.Path, Unfit: unfit})
	}
	return json.Unmarshal(must(json.Marshal(answers)), answer)
}

func TestAClassIsRefusedIfANodeWouldLoseAllItsPaths(t *testing.T) {
	s := &clusterState{source: must(readSourceConfig(&corev1.ConfigMap{Data: texts{
		configKey: `{"nodePathMap": [{"node": "a", "paths": ["/x", "/y"]}]}`,
	}}))}
	s.Nodes = slices.Clone(testNodes)
	for i := range s.Nodes {
		s.Nodes[i].Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}
	}
	if err := (&Migration{Nodes: unfitBases{"/x"}}).checkFit(t.Context(), s, "standard"); err != nil {
		t.Errorf("with a fit path left: %v", err)
	}
	if err := (&Migration{Nodes: unfitBases{"/x", "/y"}}).checkFit(t.Context(), s,
		"standard"); !strings.Contains(fmt.Sprint(err), "no /x/") {
		t.Errorf("with none left: %v", err)
	}
}
