package pause

import (
	"strings"
	"testing"

	"pgregory.net/rapid"
)

func TestEveryKubeletPathNamesItsPod(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		uid := rapid.StringMatching(`[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{32}`).Draw(t, "uid")
		kubelet := rapid.StringMatching(`(/host)?(/(var|lib|kubelet|pods|volumes|k0s|a b)){0,5}`).Draw(t, "kubelet")
		pv := rapid.SampledFrom([]string{"pvc-" + uidB, uidB, "dev", "publish", "pods"}).Draw(t, "pv")
		point := kubelet + strings.NewReplacer("UID", uid, "PV", pv).Replace(rapid.SampledFrom([]string{
			"/pods/UID/volumes/kubernetes.io~csi/PV/mount",
			"/pods/UID/volumes/kubernetes.io~csi/PV/mount/pods/" + uidB + "/volumes/inner",
			"/pods/UID/volume-subpaths/PV/main/0",
			"/pods/UID/volumeDevices/kubernetes.io~csi/PV",
			"/plugins/kubernetes.io/csi/volumeDevices/publish/PV/UID",
			"/plugins/kubernetes.io/csi/volumeDevices/PV/dev/UID",
		}).Draw(t, "form"))
		if got := podIn(podMount, point); got != uid {
			t.Fatalf("%s belongs to %q, want %s", point, got, uid)
		}
	})
}

func TestOtherPathsAreNoPods(t *testing.T) {
	for _, point := range []string{
		"", "/mnt/data", "/srv/pods/shop/volumes/a", "/var/lib/kubelet/pods/" + uidA, "/mnt/" + uidA + "/volumes/a",
	} {
		if pods, err := podsOf(append(mountsOf(uidA), point)); err == nil {
			t.Errorf("%q is taken for one of %v", point, pods)
		}
	}
	for _, group := range []string{
		"/kubepods", "/kubepods/burstable", "/system.slice/pod" + uidA, "/kubepods/pod" + uidA + "/container",
		"/kubepods.slice/kubepods-burstable.slice", "/notkubepods/pod" + uidA,
	} {
		if uid := podIn(podCgroup, group); uid != "" {
			t.Errorf("%s is taken for the cgroup of %s", group, uid)
		}
	}
}
