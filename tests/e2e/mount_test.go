//go:build e2e

package e2e

import (
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

func TestClassSetsModeAndOwner(t *testing.T) {
	s := parallel(t)
	class := s.CreateClass(harness.Parameters(map[string]string{"mode": "0750", "uid": "1000", "gid": "3000"}))
	s.CreateClaim("data", harness.Class(class))
	s.RunPod("owner", harness.Mount("data"), user(1000, nil))
	s.RunPod("stranger", harness.Mount("data"), user(1001, nil))

	equal(t, "the volume's mode and owner", s.Exec("owner", "stat -c '%a %u:%g' /data"), "750 1000:3000")
	s.Exec("owner", "touch /data/file")
	refused(t, s, "stranger", "ls /data", "Permission denied")
}

func TestFSGroupLetsANonRootPodWrite(t *testing.T) {
	s := parallel(t)
	s.CreateClaim("data", harness.Class(s.CreateClass(harness.Parameters(map[string]string{"mode": "0770"}))))
	s.RunPod("without", harness.Mount("data"), user(1000, nil))
	refused(t, s, "without", "touch /data/file", "Permission denied")

	s.RunPod("with", harness.Mount("data"), user(1000, new(int64(2000))))
	equal(t, "the new file's owner", s.Exec("with", "touch /data/file; stat -c %u:%g /data/file"), "1000:2000")
}

func TestSubPathIsInsideTheVolume(t *testing.T) {
	s := parallel(t)
	subPath := func(pod *corev1.Pod) { pod.Spec.Containers[0].VolumeMounts[0].SubPath = "app/state" }
	s.CreateClaim("data")
	s.RunPod("data", harness.Mount("data"), subPath)
	s.Exec("data", "echo data >/data/file")
	volume := s.WaitVolume("data")
	equal(t, "the file on the node", volume.ReadFile("app/state/file"), "data")

	s.DeletePod("data")
	s.RunPod("data", harness.Mount("data"), subPath)
	waitFilled(t, s, "data")
	erase(s, "data", volume)
}

// Velero and its like read volumes where the kubelet has them mounted.
func TestBackupToolSeesFilesUnderTheKubeletDirectory(t *testing.T) {
	s := parallel(t)
	node := s.SharedNodes(1)[0]
	s.RunPod("backup", harness.On(node),
		harness.MountSource("pods", corev1.VolumeSource{
			HostPath: &corev1.HostPathVolumeSource{Path: "/var/lib/kubelet/pods"},
		}),
		func(pod *corev1.Pod) {
			pod.Spec.Containers[0].VolumeMounts[0].MountPropagation = new(corev1.MountPropagationHostToContainer)
		})
	volume := fill(s, "data", node)
	got := s.Exec("backup", `cat "/pods/$1/volumes/kubernetes.io~csi/$2/mount/file"`, string(s.Pod("data").UID),
		volume.PV.Name)
	equal(t, "the file that the tool reads", got, "data")
	erase(s, "data", volume)
}

func TestReadOnlyPodBesideAWriter(t *testing.T) {
	s := parallel(t)
	volume := fill(s, "data", s.SharedNodes(1)[0])
	reader := s.RunPod("reader", harness.Mount("data"), func(pod *corev1.Pod) {
		pod.Spec.Volumes[0].PersistentVolumeClaim.ReadOnly = true
	})
	refused(t, s, "reader", "touch /data/new", "Read-only file system")

	// The runtime makes the container's mount read-only by itself, so look at the driver's too.
	target := "/var/lib/kubelet/pods/" + string(reader.UID) + "/volumes/kubernetes.io~csi/" + volume.PV.Name + "/mount"
	hasOptions(t, volume.Node.Run(mountOptionsOf, target), "ro")

	s.Exec("data", "echo more >/data/file")
	equal(t, "what the reader sees", s.Exec("reader", "cat /data/file"), "more")
}

func TestClassMountOptionsReachThePod(t *testing.T) {
	s := parallel(t)
	s.CreateClaim("strict", harness.Class(s.CreateClass(mountOptions("noexec", "nosuid", "nodev", "noatime"))))
	s.CreateClaim("plain")
	s.RunPod("app", harness.Mount("strict"), harness.Mount("plain"))
	s.Exec("app", `for dir in /strict /plain; do printf '#!/bin/sh\necho ran' >$dir/script; chmod +x $dir/script; done`)

	hasOptions(t, s.Exec("app", mountOptionsOf, "/strict"), "rw", "noexec", "nosuid", "nodev", "noatime")
	refused(t, s, "app", "/strict/script", "Permission denied")
	equal(t, "the script on a volume of another class", s.Exec("app", "/plain/script"), "ran")
}

func TestSeveralPodsShareAVolume(t *testing.T) {
	t.Parallel()
	for _, mode := range []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce, corev1.ReadWriteMany} {
		t.Run(string(mode), func(t *testing.T) {
			s := parallel(t)
			s.CreateClaim("data", harness.Access(mode))
			pods := []string{"a", "b", "c"}
			for _, pod := range pods {
				s.CreatePod(pod, harness.Mount("data"))
			}
			volume := s.WaitVolume("data")
			for _, pod := range pods {
				equal(t, "the node of pod "+pod, s.WaitRunning(pod).Spec.NodeName, volume.Node.Name)
				s.Exec(pod, `printf "$1" >>/data/file`, pod)
			}
			s.DeletePod("a")
			s.Exec("b", "printf ! >>/data/file")
			equal(t, "the shared file", s.Exec("c", "cat /data/file"), "abc!")
		})
	}
}

func TestReadOnlyManyIsPinnedToOneNode(t *testing.T) {
	s := parallel(t)
	s.CreateClaim("data", harness.Access(corev1.ReadOnlyMany))
	pods := []string{"a", "b"}
	for _, pod := range pods {
		s.CreatePod(pod, harness.Mount("data"), func(pod *corev1.Pod) {
			pod.Spec.Volumes[0].PersistentVolumeClaim.ReadOnly = true
		})
	}
	volume := s.WaitVolume("data")
	volume.Node.Run(`echo seeded >"$1/file"`, volume.Path)
	for _, pod := range pods {
		equal(t, "the node of pod "+pod, s.WaitRunning(pod).Spec.NodeName, volume.Node.Name)
		equal(t, "the file in pod "+pod, s.Exec(pod, "cat /data/file"), "seeded")
		refused(t, s, pod, "touch /data/new", "Read-only file system")
	}
}

func TestReadWriteOncePodAdmitsOnePodAtATime(t *testing.T) {
	s := parallel(t)
	volume := fill(s, "data", s.SharedNodes(1)[0], harness.Access(corev1.ReadWriteOncePod))

	// A pod that names its node gets past the scheduler, which would otherwise hold it back.
	s.CreatePod("pinned", harness.Mount("data"), func(pod *corev1.Pod) { pod.Spec.NodeName = volume.Node.Name })
	s.WaitEvent("pinned", "FailedMount")
	equal(t, "the pinned pod's phase", s.Pod("pinned").Status.Phase, corev1.PodPending)
	s.DeletePod("pinned")

	s.CreatePod("next", harness.Mount("data"))
	s.WaitEvent("next", "FailedScheduling", "ReadWriteOncePod")
	s.DeletePod("data")
	s.WaitRunning("next")
	equal(t, "the file in the next pod", s.Exec("next", "cat /data/file"), "data")
}

const mountOptionsOf = `awk -v target="$1" '$5 == target {print $6}' /proc/self/mountinfo`

func hasOptions(t *testing.T, options string, wanted ...string) {
	t.Helper()
	for _, option := range wanted {
		if !slices.Contains(strings.Split(options, ","), option) {
			t.Errorf("the mount has options %q, want %s among them", options, option)
		}
	}
}

func mountOptions(options ...string) harness.ClassOption {
	return func(class *storagev1.StorageClass) { class.MountOptions = options }
}

func user(uid int64, fsGroup *int64) harness.PodOption {
	return func(pod *corev1.Pod) {
		pod.Spec.SecurityContext = &corev1.PodSecurityContext{RunAsUser: &uid, RunAsGroup: &uid, FSGroup: fsGroup}
	}
}
