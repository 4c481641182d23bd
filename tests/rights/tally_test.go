package main

import (
	"fmt"
	"os"
	"strings"
	"testing"
)

func TestReportOnTheShippedManifest(t *testing.T) {
	manifest, err := os.ReadFile("../../deploy/install.yaml")
	if err != nil {
		t.Fatal(err)
	}
	rights, err := granted(manifest)
	if err != nil {
		t.Fatal(err)
	}
	line := func(id, program, verb, about string, code int, message string) string {
		return fmt.Sprintf(
			`{"auditID": %q, "userAgent": "%s/v1", "verb": %q, "objectRef": {%s},
			"responseStatus": {"code": %d, "message": %q},
			"user": {"username": "system:serviceaccount:localpath-system:localpath-csi-node"}}`, id, program, verb,
			about, code, message)
	}
	const pv, pod = `"resource": "persistentvolumes"`, `"resource": "pods", "namespace": "localpath-system"`
	log := line("1", "csi-provisioner", "watch", pv, 200, "") + line("1", "csi-provisioner", "watch", pv, 200, "") +
		line("2", "localpath-csi", "patch",
			`"apiGroup": "localpath.csi", "resource": "localpathnodes", "subresource": "status"`, 200, "") +
		line("3", "localpath-csi", "list", pod, 200, "") +
		line("4", "localpath-csi", "get", `"resource": "persistentvolumeclaims", "namespace": "shop"`, 404, "") +
		line("5", "e2e.test", "create", pv, 201, "") +
		line("6", "csi-provisioner", "delete", pv, 403,
			`"a" is forbidden: ValidatingAdmissionPolicy denied request: not yours`) +
		line("7", "csi-provisioner", "get", `"resource": "secrets"`, 403, `"b" is forbidden: User "c" cannot get`) +
		`{"auditID": "cut o`

	var report strings.Builder
	counts := newTally(rights)
	if err := counts.read(strings.NewReader(log)); err != nil {
		t.Fatal(err)
	}
	if err := counts.write(&report); err != nil {
		t.Fatal(err)
	}
	for _, want := range []string{
		"node all persistentvolumes watch 1", "controller all persistentvolumes watch UNUSED",
		"node all localpathnodes/status patch 1", "node localpath-system pods list 1", "node all pods list UNUSED",
		"node all persistentvolumeclaims get 1", "node all persistentvolumes create UNUSED",
		"node all persistentvolumes delete UNUSED",
		`csi-provisioner delete persistentvolumes policy: "not yours" 1`, "csi-provisioner get secrets RBAC 1",
	} {
		if !strings.Contains(strings.Join(strings.Fields(report.String()), " "), want) {
			t.Errorf("the report lacks %q:\n%s", want, &report)
		}
	}
}
