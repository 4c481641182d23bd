//go:build e2e

package e2e

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/adopt"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/nodeexec"
	"github.com/localpath-csi/localpath-csi/tests/harness"
)

// withExport has the lab's nodes, whose kernel may lack NFS, report a folder that they all see as an export.
type withExport struct {
	s      *harness.Scenario
	export nodeapi.Export
}

func (w withExport) Run(ctx context.Context, node string, stdin, answer any, args ...string) error {
	input, err := json.Marshal(stdin)
	if err != nil {
		return err
	}
	command := w.s.Command(ctx, "kubectl", slices.Concat([]string{
		"exec", "--stdin", "--namespace", harness.DriverNamespace, w.s.Node(node).DriverPod().Name,
		"--container", nodeexec.Container, "--", "localpath-csi",
	}, args, []string{"--output=json"})...)
	var said strings.Builder
	command.Stdin, command.Stderr = bytes.NewReader(input), &said
	output, err := command.Output()
	if err != nil {
		return fmt.Errorf("%w: %s", err, &said)
	}
	if answer != nil {
		err = json.Unmarshal(output, answer)
	}
	if shared, is := answer.(*nodeapi.Shared); is {
		shared.Exports = append(shared.Exports, w.export)
	}
	return err
}

// earlierShares has what local-path makes on a sharedFileSystemPath, and what nfs-subdir makes. Neither runs.
const earlierShares = `{apiVersion: v1, kind: List, items: [
	{apiVersion: v1, kind: ConfigMap, metadata: {namespace: NS, name: theirs},
		data: {config.json: '{"sharedFileSystemPath": "FOLDER/host"}'}},
	{apiVersion: apps/v1, kind: Deployment, metadata: {namespace: NS, name: nfs}, spec: {replicas: 0,
		selector: {matchLabels: {app: nfs}}, template: {metadata: {labels: {app: nfs}}, spec: {containers: [
		{name: nfs, image: none, env: [{name: PROVISIONER_NAME, value: example.com/nfs},
		{name: NFS_SERVER, value: nas.invalid}, {name: NFS_PATH, value: /srv/nfs}]}]}}}},
	{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: NS-host}, provisioner: example.com/host},
	{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: NS-nfs}, provisioner: example.com/nfs,
		mountOptions: [nfsvers=4.1], parameters: {pathPattern: "${.PVC.name}"}},
	{apiVersion: v1, kind: PersistentVolume,
		metadata: {name: NS-host, annotations: {pv.kubernetes.io/provisioned-by: example.com/host}},
		spec: {capacity: {storage: 1Gi}, accessModes: [ReadWriteMany], storageClassName: NS-host,
		persistentVolumeReclaimPolicy: Delete, hostPath: {path: FOLDER/host/old, type: DirectoryOrCreate}}},
	{apiVersion: v1, kind: PersistentVolume,
		metadata: {name: NS-nfs, annotations: {pv.kubernetes.io/provisioned-by: example.com/nfs}},
		spec: {capacity: {storage: 1Gi}, accessModes: [ReadWriteMany], storageClassName: NS-nfs,
		persistentVolumeReclaimPolicy: Delete, mountOptions: [nfsvers=4.1, noatime],
		nfs: {server: nas.invalid, path: /srv/nfs/old}}}]}`

func TestAdoptSharedVolumes(t *testing.T) {
	s := alone(t)
	s.NeedLab("its nodes must see one folder")
	nodes, folder, kinds := s.SharedNodes(2), t.TempDir(), []string{"host", "nfs"}
	s.Cleanup(func() {
		kubectl(s, "delete", "--namespace", harness.DriverNamespace, "configmap", "localpath-config",
			"--ignore-not-found")
		kubectl(s, "delete", "storageclass", s.Namespace+"-host", s.Namespace+"-nfs", "--ignore-not-found")
	})
	s.Must(s.Apply(strings.NewReplacer("NS", s.Namespace, "FOLDER", folder).Replace(earlierShares)))
	for _, kind := range kinds {
		s.Must(os.MkdirAll(filepath.Join(folder, kind, "old"), 0o777))
		s.Must(os.WriteFile(filepath.Join(folder, kind, "old/file"), []byte(kind), 0o644))
		name := s.Namespace + "-" + kind
		s.CreateClaim(kind, harness.Class(name), harness.VolumeName(name), harness.Access(corev1.ReadWriteMany))
	}
	s.RunPod("before", harness.Mount("host"), harness.On(nodes[0]))
	s.WaitBound("nfs")

	_, said, _ := s.PluginStreams("adopt", "--namespace", s.Namespace, "nfs", "--provisioner=example.com/nfs", "--yes")
	contains(t, "adopt with no mount", said, "mount -t nfs -o nfsvers=4.1 nas.invalid:/srv/nfs /mnt/nfs")

	export := nodeapi.Export{Server: "nas.invalid", Remote: "/srv", Path: folder}
	run := func(m adopt.Migration) {
		m.Kube, m.API, m.Nodes = s.Client, s.API, withExport{s, export}
		m.Namespace, m.Claims, m.ConfigMap = s.Namespace, kinds, s.Namespace+"/theirs"
		m.Provisioners = []string{"example.com/host", "example.com/nfs"}
		plan, err := m.Plan(s.Ctx)
		s.Must(err)
		s.Must(m.Apply(s.Ctx, plan, func(name string, outcome adopt.Outcome) { t.Log(name, outcome) }))
		equal(t, "what was done", plan.Count(adopt.Done), len(plan.Volumes)+len(plan.Classes))
	}
	specs := func() string { return s.WaitBound("host").Spec.String() + s.WaitBound("nfs").Spec.String() }
	before := specs()
	run(adopt.Migration{})
	run(adopt.Migration{Undo: true})
	equal(t, "the PVs after an undo", specs(), before)

	run(adopt.Migration{Classes: true})
	s.CreateClaim("fresh", harness.Class(s.Namespace+"-nfs"), harness.Access(corev1.ReadWriteMany))
	s.RunPod("after", harness.Mount("host"), harness.Mount("nfs"), harness.Mount("fresh"), harness.On(nodes[1]))
	s.Exec("before", "echo -n ' and more' >>/host/file")
	equal(t, "what a pod on another node finds", s.Exec("after", "cat /nfs/file /host/file"), "nfshost and more")
	equal(t, "the new volume's path", pvinfo.Path(s.WaitBound("fresh")), folder+"/nfs/fresh")

	kubectl(s, "delete", "--namespace", s.Namespace, "pods,pvc", "--all")
	s.Eventually("the PVs to go", func() error {
		if left := s.PVs(); len(left) > 0 {
			return fmt.Errorf("%s is left", left[0].Name)
		}
		return nil
	})
	trash, err := s.Plugin("trash", "list", "--namespace", s.Namespace)
	s.Must(err)
	equal(t, "the volumes that nfs-subdir would have archived", strings.Count(trash, "(shared)"), 2)
}
