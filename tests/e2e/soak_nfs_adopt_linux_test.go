//go:build e2e

package e2e

import (
	"fmt"
	"path"
	"regexp"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/tests/harness"
)

// What an installation of nfs-subdir-external-provisioner leaves in a cluster. The program itself does not run.
const (
	subdirInstall = `{apiVersion: v1, kind: List, items: [
	{apiVersion: apps/v1, kind: Deployment, metadata: {namespace: $NS, name: nfs}, spec: {replicas: 0,
		selector: {matchLabels: {app: nfs}}, template: {metadata: {labels: {app: nfs}}, spec: {containers: [
		{name: nfs, image: none, env: [{name: PROVISIONER_NAME, value: $PROVISIONER},
		{name: NFS_SERVER, value: $SERVER}, {name: NFS_PATH, value: /subdir}]}]}}}},
	{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: $NS}, provisioner: $PROVISIONER,
		allowVolumeExpansion: true, mountOptions: [nfsvers=4.1], parameters: {archiveOnDelete: "true"}}]}`
	subdirPV = `{apiVersion: v1, kind: PersistentVolume,
	metadata: {name: pvc-$UID, annotations: {pv.kubernetes.io/provisioned-by: $PROVISIONER}},
	spec: {capacity: {storage: 16Mi}, accessModes: [$MODE], storageClassName: $NS, mountOptions: [nfsvers=4.1],
		claimRef: {apiVersion: v1, kind: PersistentVolumeClaim, namespace: $NS, name: $CLAIM, uid: $UID},
		persistentVolumeReclaimPolicy: Delete, nfs: {server: $SERVER, path: /subdir/$FOLDER}}}`
)

func (l nfsLab) applySubdir(manifest string, more ...string) {
	l.s.Must(l.s.Apply(strings.NewReplacer(append(more, "$NS", l.s.Namespace, "$SERVER", l.address,
		"$PROVISIONER", "cluster.local/nfs-subdir-external-provisioner")...).Replace(manifest)))
}

func (l nfsLab) installSubdir() {
	l.applySubdir(subdirInstall)
	l.s.Cleanup(func() { kubectl(l.s, "delete", "storageclass", l.s.Namespace) })
}

// subdirClaim makes a claim, and provisions it as nfs-subdir does through a squashed mount. It returns the folder.
func (l nfsLab) subdirClaim(name string, mode corev1.PersistentVolumeAccessMode) string {
	uid := string(l.s.CreateClaim(name, harness.Class(l.s.Namespace), harness.Access(mode)).UID)
	folder := fmt.Sprintf("%s-%s-pvc-%s", l.s.Namespace, name, uid)
	l.onServer(subdir, `install -d -m 777 -o 65534 -g 65534 "$1"`, folder)
	l.applySubdir(subdirPV, "$UID", uid, "$MODE", string(mode), "$CLAIM", name, "$FOLDER", folder)
	l.s.WaitBound(name)
	return folder
}

// kubeletMounts counts the NFS mounts that a node's kubelet has made itself for a PV.
func kubeletMounts(node *harness.Node, pv string) string {
	return node.Run(`grep -c "kubernetes.io~nfs/$1 " /proc/mounts || true`, pv)
}

func (l nfsLab) adoptInPlace() {
	t, s := l.t, l.s
	admin := asker{t, s, []string{"--namespace=" + s.Namespace}}
	l.installSubdir()
	folder := l.subdirClaim("media", corev1.ReadWriteMany)
	old := s.WaitBound("media")
	l.runOnBoth(harness.Mount("media"), asUser)
	s.Exec("first", writePrivateFiles, "/media")
	files := s.Exec("first", listPrivateFiles, "/media")

	// The lab's own nodes cannot mount NFS, so they play the control plane.
	for _, node := range s.SharedNodes(1) {
		const taint = "node-role.kubernetes.io/control-plane:NoSchedule"
		kubectl(s, "taint", "node", node.Name, taint)
		s.Cleanup(func() { kubectl(s, "taint", "node", node.Name, taint+"-") })
	}
	adopt := []string{"adopt", "--all", "--classes", "--yes"}
	_, err := s.Plugin("adopt", "--namespace", s.Namespace, "media", "--yes")
	contains(t, "the plan", fmt.Sprint(err), "is not mounted at /mnt/subdir on "+l.first.Name+", "+l.second.Name)
	for _, node := range l.guests() {
		node.Run(regexp.MustCompile(`mkdir -p .*`).FindString(err.Error()))
	}
	admin.run(adopt...)
	equal(t, "the adopted PV's path", pvinfo.Path(s.WaitBound("media")), path.Join("/mnt/subdir", folder))
	contains(t, "a second run", admin.shell(`kubectl localpath "$@" 2>&1`, append(adopt, admin.flags...)...),
		"Nothing to adopt.")

	// A kubelet that restarts forgets its own mount of a PV that has been replaced.
	l.restartKubelet(l.second)
	for _, node := range l.guests() {
		equal(t, "the mounts of a pod from before", kubeletMounts(node, old.Name), "1")
	}
	s.DeletePod("second")
	s.RunPod("second", harness.Mount("media"), harness.On(l.second), asUser)
	equal(t, "the files after the adoption", s.Exec("second", listPrivateFiles, "/media"), files)
	s.Exec("second", "echo new >/media/log")
	l.eventuallyPrints("first", "cat /media/log", "new")
	s.DeletePod("first")
	for _, node := range l.guests() {
		equal(t, "the old mounts on "+node.Name, kubeletMounts(node, old.Name), "0")
	}

	admin.run(append(adopt, "--undo")...)
	equal(t, "the PV after the undo", s.WaitBound("media").Spec.String(), old.Spec.String())
	s.RunPod("first", harness.Mount("media"), harness.On(l.first), asUser)
	equal(t, "the kubelet's mounts after the undo", kubeletMounts(l.first, old.Name), "1")
	equal(t, "the files after the undo", s.Exec("first", listPrivateFiles, "/media"), files)
	s.DeletePod("second")

	admin.run(adopt...)
	equal(t, "a new claim's share", path.Dir(pvinfo.Path(l.sharedClaim("fresh", s.Namespace))), "/mnt/subdir")
	l.deleteAll()
	contains(t, "what nfs-subdir would have archived", l.admin().run("trash", "list"), old.Name)
	equal(t, "the archived file", l.onServer(subdir, `find .localpath -name key -exec cat {} +`), "secret")
}

func (l nfsLab) restartKubelet(node *harness.Node) {
	old := node.Run(`pgrep --exact kubelet`)
	node.Run(`kill "$1"`, old)
	l.s.Eventually("another kubelet", func() error {
		_, err := node.TryRun(`pid=$(pgrep --exact kubelet); [ "$pid" != "$1" ]; ss -ltn | grep -q :10250`, old)
		return err
	})
}

func (l nfsLab) copyIn() {
	t, s := l.t, l.s
	l.installSubdir()
	for _, c := range []struct {
		claim, class string
		mode         corev1.PersistentVolumeAccessMode
	}{
		{"local", harness.ShippedClass, corev1.ReadWriteOnce},
		{"shared", l.sharedClass(squashed), corev1.ReadWriteMany},
	} {
		folder := l.subdirClaim(c.claim, c.mode)
		old := s.WaitBound(c.claim)
		s.RunStatefulPod("db", counting, asUser, harness.On(l.second), harness.MountSource("data", corev1.VolumeSource{
			PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: c.claim},
		}))
		s.Exec("db-0", writePrivateFiles, "/data")
		files := s.Exec("db-0", listPrivateFiles, "/data")

		step := adoptCopy(t, s, c.claim, "--class", c.class)[0]
		t.Logf("the copy to a %s volume took the app down for %vs", c.claim, step.DowntimeSeconds)
		wantCounted(t, s, 1)
		copied := s.WaitBound(c.claim)
		equal(t, "the new volume's class", copied.Spec.StorageClassName, c.class)
		equal(t, "whether it is shared", pvinfo.Shared(copied), c.mode == corev1.ReadWriteMany)
		equal(t, "the copied files", s.Exec("db-0", listPrivateFiles, "/data"), files)
		equal(t, "the old mounts", kubeletMounts(l.second, old.Name), "0")
		equal(t, "the old files", l.onServer(subdir, listPrivateFiles, folder), files)

		s.Exec("db-0", "echo later >/data/private/later")
		adoptCopy(t, s, c.claim, "--undo")
		wantCounted(t, s, 2)
		equal(t, "the mounts after the undo", kubeletMounts(l.second, old.Name), "1")
		equal(t, "what was written since", l.onServer(subdir, `cat "$1/private/later"`, folder), "later")
		adoptCopy(t, s, c.claim, "--release")

		kubectl(s, "delete", "--namespace", s.Namespace, "statefulset/db", "pvc/"+c.claim)
		kubectl(s, "delete", "pv", old.Name) // no provisioner is there to do it
	}
}
