package claims_test

import (
	"maps"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/yaml"

	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
)

func parse[T any](t *testing.T, text string) *T {
	t.Helper()
	object := new(T)
	if err := yaml.UnmarshalStrict([]byte(text), object); err != nil {
		t.Fatal(err)
	}
	return object
}

func TestTheBetaAnnotationOutranksTheClassInTheSpec(t *testing.T) {
	const beta = `metadata: {annotations: {volume.beta.kubernetes.io/storage-class: `
	for text, want := range map[string]string{
		`{}`:                           "unset",
		`spec: {storageClassName: ""}`: "",
		`spec: {storageClassName: a}`:  "a",
		`{` + beta + `b}}, spec: {storageClassName: a}}`:  "b",
		`{` + beta + `""}}, spec: {storageClassName: a}}`: "",
	} {
		if got := ptr.Deref(claims.Class(parse[corev1.PersistentVolumeClaim](t, text)), "unset"); got != want {
			t.Errorf("%s: got %q, want %q", text, got, want)
		}
	}
}

func TestWhichClaimsHaveRoomReserved(t *testing.T) {
	const hard = `{provisioner: localpath.csi, parameters: {sizeLimit: hard}}`
	for _, c := range []struct {
		claim, class string
		want         bool
	}{
		{`{}`, hard, true},
		{`spec: {volumeMode: Block}`, hard, true},
		{`spec: {selector: {}}`, hard, false},
		{`{}`, `{provisioner: localpath.csi}`, false},
		{`{}`, `{provisioner: other, parameters: {sizeLimit: hard}}`, false},
		{`{}`, `{provisioner: localpath.csi, parameters: {sizeLimit: hard, misspelt: x}}`, false},
	} {
		claim, class := parse[corev1.PersistentVolumeClaim](t, c.claim), parse[storagev1.StorageClass](t, c.class)
		if _, got := claims.HardClass(claim, class); got != c.want {
			t.Errorf("%s of %s: got %v", c.claim, c.class, got)
		}
	}
}

func TestAPodsClaimsIncludeEphemeralOnesAndAreNamedOnce(t *testing.T) {
	pod := parse[corev1.Pod](t, `{metadata: {name: db}, spec: {volumes: [
  {name: a, persistentVolumeClaim: {claimName: wal}}, {name: scratch, ephemeral: {}}, {name: tmp, emptyDir: {}},
  {name: b, persistentVolumeClaim: {claimName: wal}}]}}`)
	if got := claims.Of(pod); !slices.Equal(got, []string{"db-scratch", "wal"}) {
		t.Errorf("got %q", got)
	}
}

func TestATopologyTermMustMatchWhole(t *testing.T) {
	class := parse[storagev1.StorageClass](t, `allowedTopologies:
- matchLabelExpressions: [{key: zone, values: [a, b]}, {key: disk, values: [ssd]}]
- matchLabelExpressions: [{key: zone, values: [c]}]`)
	for _, c := range []struct{ node, want labels.Set }{
		{labels.Set{"zone": "b", "disk": "ssd", "os": "linux"}, labels.Set{"zone": "b", "disk": "ssd"}},
		{labels.Set{"zone": "c", "disk": "ssd"}, labels.Set{"zone": "c"}},
		{labels.Set{"zone": "a"}, nil},
	} {
		node := &corev1.Node{}
		node.Labels = c.node
		if got, allowed := claims.AllowedTerm(class, node); !maps.Equal(got, c.want) || allowed != (c.want != nil) {
			t.Errorf("%v: got %v and %v", c.node, got, allowed)
		}
	}
	if _, allowed := claims.AllowedTerm(&storagev1.StorageClass{}, &corev1.Node{}); !allowed {
		t.Error("a class with no terms refuses a node")
	}
}

func TestADroppedSourceIsFoundInWhatTheClientWrote(t *testing.T) {
	const (
		applied = `metadata: {annotations: {kubectl.kubernetes.io/last-applied-configuration: `
		managed = `metadata: {managedFields: [{fieldsV1: {"f:spec": {"f:dataSourceRef": {"f:namespace": {}}}}}]}`
	)
	for text, want := range map[string]bool{
		applied + `'{"spec": {"dataSourceRef": {"namespace": "other"}}}'}}`: true,
		applied + `'{"spec": {"dataSourceRef": {"namespace": ""}}}'}}`:      false,
		applied + `'not JSON'}}`: false,
		managed:                  true,
		`{` + managed + `, spec: {dataSourceRef: {kind: VolumeSnapshot, name: kept}}}`: false,
	} {
		if got := claims.HasDroppedSource(parse[corev1.PersistentVolumeClaim](t, text)); got != want {
			t.Errorf("%s: got %v", text, got)
		}
	}
}
