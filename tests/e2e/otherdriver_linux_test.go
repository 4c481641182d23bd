//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

// otherDriver is ./otherdriver on two nodes, with the stock provisioner. Its volumes must be attached.
type otherDriver struct {
	name   string // also of its class
	folder string
	nodes  []*harness.Node
}

const otherDriverObjects = `
{apiVersion: storage.k8s.io/v1, kind: CSIDriver, metadata: {name: NAME}, spec: {attachRequired: true}}
---
{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: NAME}, provisioner: NAME,
  allowVolumeExpansion: true}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: NAME}
rules:
  - apiGroups: ["", storage.k8s.io]
    resources: [persistentvolumes, persistentvolumeclaims, storageclasses, events]
    verbs: ["*"]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: NAME}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: NAME}
subjects: [{kind: ServiceAccount, name: default, namespace: SPACE}]
`

const otherDriverPod = `
---
apiVersion: v1
kind: Pod
metadata: {name: NODE, namespace: SPACE}
spec:
  nodeName: NODE
  terminationGracePeriodSeconds: 1
  volumes:
    - {name: kubelet, hostPath: {path: /var/lib/kubelet}}
    - {name: other, hostPath: {path: FOLDER}}
  containers:
    - name: driver
      image: busybox
      imagePullPolicy: IfNotPresent
      command: [/other/driver, NAME, NODE, /csi/csi.sock, /other]
      securityContext: {privileged: true}
      volumeMounts:
        - &socket {name: kubelet, subPath: plugins/NAME, mountPath: /csi}
        - {name: kubelet, mountPath: /var/lib/kubelet, mountPropagation: Bidirectional}
        - {name: other, mountPath: /other}
    - name: registrar
      image: REGISTRAR
      args: [--csi-address=/csi/csi.sock, --kubelet-registration-path=/var/lib/kubelet/plugins/NAME/csi.sock]
      volumeMounts: [*socket, {name: kubelet, subPath: plugins_registry, mountPath: /registration}]
`

const otherProvisioner = `
    - {name: provisioner, image: "PROVISIONER", args: [--csi-address=/csi/csi.sock], volumeMounts: [*socket]}
`

// startOtherDriver serves until the test and its subtests have ended.
func startOtherDriver(t *testing.T, s *harness.Scenario) otherDriver {
	s.NeedLab("its pods run a program from this machine")
	d := otherDriver{name: s.Namespace + ".example.com", folder: t.TempDir(), nodes: s.SharedNodes(2)[:2]}
	build := exec.Command("go", "build", "-tags=e2e", "-o", filepath.Join(d.folder, "driver"), "./otherdriver")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	image := func(name string) string { return regexp.MustCompile(`\S+/` + name + `:\S+`).FindString(s.Manifest()) }
	pod := func(node *harness.Node) string { return strings.ReplaceAll(otherDriverPod, "NODE", node.Name) }
	s.Must(s.Apply(strings.NewReplacer("NAME", d.name, "SPACE", s.Namespace, "FOLDER", d.folder,
		"REGISTRAR", image("csi-node-driver-registrar"), "PROVISIONER", image("csi-provisioner"),
	).Replace(otherDriverObjects + pod(d.nodes[0]) + pod(d.nodes[1]) + otherProvisioner)))
	ctx, stop := context.WithCancel(s.Ctx)
	var attaching sync.WaitGroup
	attaching.Go(func() {
		wait.UntilWithContext(ctx, func(ctx context.Context) { d.attach(ctx, t, s) }, 200*time.Millisecond)
	})
	s.Cleanup(func() {
		defer attaching.Wait()
		defer stop()
		s.Eventually("the other driver's volumes to go", func() error { return d.checkNoVolumes(s) })
		_, err := s.Kubectl("delete", "csidriver,storageclass,clusterrole,clusterrolebinding", d.name)
		s.Must(err)
	})
	for _, node := range d.nodes {
		s.WaitRunning(node.Name)
	}
	return d
}

func (d otherDriver) serves(pv *corev1.PersistentVolume) bool {
	return pv.Spec.CSI != nil && pv.Spec.CSI.Driver == d.name
}

func (d otherDriver) checkNoVolumes(s *harness.Scenario) error {
	pvs, err := s.Client.CoreV1().PersistentVolumes().List(s.Ctx, metav1.ListOptions{})
	if err == nil && slices.ContainsFunc(pvs.Items, func(pv corev1.PersistentVolume) bool { return d.serves(&pv) }) {
		return fmt.Errorf("%s still has a PV", d.name)
	}
	return err
}

// attach does once what external-attacher does to the API's objects. Like that, it needs an attachment's PV to attach
// and to detach. A write that fails is made again the next time.
func (d otherDriver) attach(ctx context.Context, t *testing.T, s *harness.Scenario) {
	pvs, attachments := s.Client.CoreV1().PersistentVolumes(), s.Client.StorageV1().VolumeAttachments()
	finalizer := "external-attacher/" + strings.ReplaceAll(d.name, ".", "-")
	attached, err := attachments.List(ctx, metav1.ListOptions{})
	if err != nil {
		return
	}
	all, err := pvs.List(ctx, metav1.ListOptions{})
	if err != nil {
		return
	}
	attached.Items = slices.DeleteFunc(attached.Items,
		func(a storagev1.VolumeAttachment) bool { return a.Spec.Attacher != d.name })
	needed := map[string]bool{}
	for _, a := range attached.Items {
		name := *a.Spec.Source.PersistentVolumeName
		needed[name] = true
		i := slices.IndexFunc(all.Items, func(pv corev1.PersistentVolume) bool { return pv.Name == name })
		switch {
		case i < 0 || !d.serves(&all.Items[i]):
			t.Errorf("PV %s was taken from its driver while it was attached", name)
			fallthrough
		case a.DeletionTimestamp != nil:
			a.Finalizers = nil
			_, _ = attachments.Update(ctx, &a, metav1.UpdateOptions{})
		case !slices.Contains(all.Items[i].Finalizers, finalizer):
			all.Items[i].Finalizers = append(all.Items[i].Finalizers, finalizer)
			_, _ = pvs.Update(ctx, &all.Items[i], metav1.UpdateOptions{})
		case len(a.Finalizers) == 0:
			a.Finalizers = []string{finalizer}
			_, _ = attachments.Update(ctx, &a, metav1.UpdateOptions{})
		case !a.Status.Attached:
			a.Status.Attached = true
			_, _ = attachments.UpdateStatus(ctx, &a, metav1.UpdateOptions{})
		}
	}
	for _, pv := range all.Items {
		if pv.DeletionTimestamp != nil && !needed[pv.Name] && slices.Contains(pv.Finalizers, finalizer) {
			pv.Finalizers = slices.DeleteFunc(pv.Finalizers, func(f string) bool { return f == finalizer })
			_, _ = pvs.Update(ctx, &pv, metav1.UpdateOptions{})
		}
	}
}
