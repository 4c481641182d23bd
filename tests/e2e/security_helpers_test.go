//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/yaml"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/tests/harness"
)

var (
	podResource      = schema.GroupVersionResource{Version: "v1", Resource: "pods"}
	nodeResource     = schema.GroupVersionResource{Version: "v1", Resource: "nodes"}
	pvResource       = schema.GroupVersionResource{Version: "v1", Resource: "persistentvolumes"}
	claimResource    = schema.GroupVersionResource{Version: "v1", Resource: "persistentvolumeclaims"}
	capacityResource = schema.GroupVersionResource{
		Group: "storage.k8s.io", Version: "v1", Resource: "csistoragecapacities",
	}
	snapshotResource = schema.GroupVersionResource{
		Group: "snapshot.storage.k8s.io", Version: "v1", Resource: "volumesnapshots",
	}
	contentResource = schema.GroupVersionResource{
		Group: "snapshot.storage.k8s.io", Version: "v1", Resource: "volumesnapshotcontents",
	}

	nodeStatusResource  = v1alpha1.GroupVersion.WithResource("localpathnodes")
	replacementResource = v1alpha1.GroupVersion.WithResource("volumereplacements")

	onlyTry = []string{metav1.DryRunAll}
)

// apiObject is an object to try writes on. Each is a dry run, which passes admission and changes nothing.
type apiObject struct {
	s               *harness.Scenario
	resource        schema.GroupVersionResource
	namespace, name string
}

// dryRun tries one write.
type dryRun func() error

func (o apiObject) through(client dynamic.Interface) dynamic.ResourceInterface {
	return client.Resource(o.resource).Namespace(o.namespace)
}

func (o apiObject) json(text string) []byte {
	converted, err := yaml.YAMLToJSON([]byte(text))
	o.s.Must(err)
	return converted
}

func (o apiObject) parse(text string) *unstructured.Unstructured {
	var object unstructured.Unstructured
	o.s.Must(object.UnmarshalJSON(o.json(text)))
	return &object
}

func (o apiObject) create(client dynamic.Interface, text string) dryRun {
	return func() error {
		_, err := o.through(client).Create(o.s.Ctx, o.parse(text), metav1.CreateOptions{DryRun: onlyTry})
		return err
	}
}

func (o apiObject) patch(client dynamic.Interface, text string, subresource ...string) dryRun {
	return func() error {
		_, err := o.through(client).Patch(o.s.Ctx, o.name, types.MergePatchType, o.json(text),
			metav1.PatchOptions{DryRun: onlyTry}, subresource...)
		return err
	}
}

// update is patch for a client that may only replace the whole object.
func (o apiObject) update(client dynamic.Interface, text string) dryRun {
	admin := o.through(o.s.As(rest.ImpersonationConfig{}))
	return func() error {
		object, err := admin.Patch(o.s.Ctx, o.name, types.MergePatchType, o.json(text),
			metav1.PatchOptions{DryRun: onlyTry})
		o.s.Must(err)
		_, err = o.through(client).Update(o.s.Ctx, object, metav1.UpdateOptions{DryRun: onlyTry})
		return err
	}
}

func (o apiObject) remove(client dynamic.Interface) dryRun {
	return func() error { return o.through(client).Delete(o.s.Ctx, o.name, metav1.DeleteOptions{DryRun: onlyTry}) }
}

// replacementText describes no PV, so that the controller does nothing about it.
func replacementText(name, operation string) string {
	return fmt.Sprintf(`{apiVersion: localpath.csi/v1alpha1, kind: VolumeReplacement, metadata: {name: %s}, `+
		`spec: {operation: %s, old: {}, new: {}}}`, name, operation)
}

// decoyObject really makes an object that belongs to no namespace, until the test ends.
func decoyObject(s *harness.Scenario, resource schema.GroupVersionResource, text string) apiObject {
	o := apiObject{s: s, resource: resource}
	admin := o.through(s.As(rest.ImpersonationConfig{}))
	made, err := admin.Create(s.Ctx, o.parse(text), metav1.CreateOptions{})
	s.Must(err)
	o.name = made.GetName()
	s.Cleanup(func() {
		s.Must(admin.Delete(s.Ctx, o.name, metav1.DeleteOptions{}))
		s.Eventually("decoy "+o.name+" to go", func() error {
			return harness.Gone(admin.Patch(s.Ctx, o.name, types.MergePatchType, o.json(`metadata: {finalizers: null}`),
				metav1.PatchOptions{}))
		})
	})
	return o
}

// pluginOf is the plugin of a node that need not exist. It has the extra info that its token would give.
func pluginOf(s *harness.Scenario, node string) dynamic.Interface {
	return s.As(rest.ImpersonationConfig{UserName: harness.PluginUser, Extra: map[string][]string{
		"authentication.kubernetes.io/node-name": {node}, "authentication.kubernetes.io/pod-name": {"decoy"},
	}})
}

// twins are two writes that differ in one thing, and some words of the refusal that the second must get.
type twins struct {
	allowed, refused dryRun
	words            string
}

func checkTwins(t *testing.T, s *harness.Scenario, all map[string]twins) {
	t.Helper()
	// A policy that was applied a moment ago may not be in force yet.
	nameless := apiObject{s: s, resource: capacityResource, namespace: harness.DriverNamespace}.
		create(s.As(rest.ImpersonationConfig{UserName: harness.PluginUser}), capacityText("nowhere"))
	s.Eventually("the policy to refuse a plugin with no node", func() error {
		return refusedByPolicy(nameless(), "the token of its pod")
	})

	for what, pair := range all {
		if err := pair.allowed.settled(s); err != nil {
			t.Errorf("%s: its allowed twin failed: %v", what, err)
		}
		if err := refusedByPolicy(pair.refused.settled(s), pair.words); err != nil {
			t.Errorf("%s: %v", what, err)
		}
	}
}

// settled gives the first result that is no conflict with another writer.
func (try dryRun) settled(s *harness.Scenario) (result error) {
	s.Eventually("a write with no conflict", func() error {
		if result = try(); apierrors.IsConflict(result) {
			return result
		}
		return nil
	})
	return result
}

func refusedByPolicy(err error, words string) error {
	if text := fmt.Sprint(err); !apierrors.IsForbidden(err) || !strings.Contains(text, "ValidatingAdmissionPolicy") ||
		!strings.Contains(text, words) {
		return fmt.Errorf("got %q, want the policy to refuse with %q", text, words)
	}
	return nil
}

func capacityText(value string) string {
	return fmt.Sprintf(`{apiVersion: storage.k8s.io/v1, kind: CSIStorageCapacity, metadata: {generateName: decoy-},
		storageClassName: decoy, capacity: 1Gi, nodeTopology: {matchLabels: {%s: %q}}}`, harness.TopologyKey, value)
}
