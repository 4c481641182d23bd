//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
)

func TestAMoveIsAppliedAsAManifest(t *testing.T) {
	s := parallel(t)
	nodes := s.SharedNodes(2)
	from, to := nodes[0], nodes[1]
	m := newFaultyMoves(t, s, from, to)
	m.startRecorder(from)
	s.Exec("db-0", "dd if=/dev/urandom of=/data/ballast bs=1M count=16 conv=fsync")
	manifest := func(name, claim string) string {
		s.Cleanup(func() { kubectl(s, "delete", "volumemove", name, "--ignore-not-found", "--wait=false") })
		return fmt.Sprintf(`{"apiVersion": "localpath.csi/v1alpha1", "kind": "VolumeMove", "metadata": {"name": %q},
			"spec": {"claims": [{"namespace": %q, "name": %q}], "to": %q, "bytesPerSecond": 65536}}`,
			name, s.Namespace, claim, to.Name)
	}
	name := s.Namespace

	kubectl(s, "--namespace", s.Namespace, "create", "rolebinding", "tenant", "--clusterrole=admin", "--user=tenant")
	asTenant := s.Command(s.Ctx, "kubectl", "create", "--as=tenant", "--filename=-")
	asTenant.Stdin = strings.NewReader(manifest(name, "data"))
	said, _ := asTenant.CombinedOutput()
	contains(t, "the answer to a namespace's admin", string(said), "forbidden")

	s.Must(s.Apply(manifest(name+"-wrong", "nosuch")))
	kubectl(s, "wait", "--for=condition=Failed", "--timeout=3m", "volumemove/"+name+"-wrong")
	contains(t, "why it failed", kubectl(s, "get", "volumemove", name+"-wrong", "--output=wide"), `no claim "nosuch"`)

	s.Must(s.Apply(manifest(name, "data")))
	m.await(name, "some bytes to be sent", func(status movestore.Summary) bool { return status.Bytes > 0 })
	row := strings.Join(strings.Fields(kubectl(s, "get", "volumemove", name)), " ")
	contains(t, "the row", row, fmt.Sprintf("NAME CLAIMS FROM TO PHASE PROGRESS AGE %s %s/data %s %s Copying ",
		name, s.Namespace, from.Name, to.Name))
	contains(t, "the progress", row, "% ")
	_, err := s.Kubectl("patch", "volumemove", name, "--type=merge", `--patch={"spec":{"to":"elsewhere"}}`)
	contains(t, "the answer to another destination", fmt.Sprint(err), "spec.to is fixed")
	_, err = s.Kubectl("patch", "volumemove", name, "--type=merge",
		`--patch={"spec":{"revertRequested":"2026-01-01T00:00:00Z"}}`)
	contains(t, "the answer to a time that no client could read", fmt.Sprint(err), "should match")

	kubectl(s, "patch", "volumemove", name, "--type=merge", `--patch={"spec":{"bytesPerSecond":0}}`)
	kubectl(s, "wait", "--for=condition=Complete", "--timeout=3m", "volumemove/"+name)
	m.checkOnlyOn(to)
	kubectl(s, "wait", "--for=condition=Ready", "--timeout=3m", "localpathnode/"+to.Name)
}
