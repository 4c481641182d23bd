//go:build e2e

package e2e

import (
	"fmt"
	"path"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/tests/harness"
	"github.com/localpath-csi/localpath-csi/tests/soak"
)

// sharedClass is the class of docs/shared.md. Nodes that lack the share may try its claims too.
func (l nfsLab) sharedClass(export string, more ...string) string {
	parameters := map[string]string{"storageClassConfig": export}
	for i := 0; i < len(more); i += 2 {
		parameters[more[i]] = more[i+1]
	}
	return l.s.CreateClass(harness.Parameters(parameters), func(class *storagev1.StorageClass) {
		class.VolumeBindingMode = nil
	})
}

func (l nfsLab) sharedClaim(name, class string) *corev1.PersistentVolume {
	l.s.CreateClaim(name, harness.Class(class), harness.Access(corev1.ReadWriteMany))
	return l.s.WaitBound(name)
}

// shareAClaim takes the owner that the server gives to root's files.
func (l nfsLab) shareAClaim(export, rootBecomes string) {
	t, s, share := l.t, l.s, "/srv/"+export
	outsider := s.SharedNodes(1)[0]
	outsider.Run(`mkdir -p "$1"`, share)
	for _, node := range l.guests() {
		l.waitShare(node, export, "online")
	}
	site := l.sharedClaim("site", l.sharedClass(export))
	kept := l.sharedClaim("kept", l.sharedClass(export, "archiveOnDelete", "true",
		"pathPattern", "{{ .PVC.Namespace }}/{{ .PVC.Name }}/"))
	equal(t, "the affinity", site.Spec.NodeAffinity, nil)
	equal(t, "the path by the pattern", pvinfo.Path(kept), path.Join(share, s.Namespace, "kept"))
	folder := path.Base(pvinfo.Path(site))

	s.CreatePod("outsider", harness.Mount("site"), harness.On(outsider))
	s.CreatePod("user", harness.Mount("site"), harness.Mount("kept"), harness.On(l.second), asUser)
	s.RunPod("root", harness.Mount("site"), harness.On(l.first))
	s.WaitRunning("user")
	s.Exec("root", "echo root >/site/log; chmod 666 /site/log")
	s.Exec("user", "echo user >>/site/log")
	equal(t, "what both wrote", s.Exec("root", "cat /site/log"), "root\nuser")
	equal(t, "the owner of root's file", l.onServer(export, `stat -c %u "$1/log"`, folder), rootBecomes)
	s.Exec("user", writePrivateFiles, "/site")
	s.Exec("user", writePrivateFiles, "/kept")
	files := s.Exec("user", listPrivateFiles, "/kept")

	s.WaitEvent("outsider", "FailedMount", share+" is offline")
	contains(t, "the problem", l.waitShare(outsider, export, "offline"), "it is not shared")
	contains(t, "the explanation", l.admin().run("explain", "pod/outsider"), "it is not shared")
	s.DeletePod("outsider")
	var told explanation
	s.Must(l.admin().decode(&told, "explain", "pvc/site"))
	if len(told.Findings) != 0 || len(told.Volumes) != 1 || told.Volumes[0].Path != pvinfo.Path(site) ||
		len(told.Volumes[0].Mounts) != 2 {
		t.Errorf("got %+v, want no finding, and %s with two mounts", told, pvinfo.Path(site))
	}

	l.deleteAll()
	l.waitGoneFromServer(export, site.Name)
	contains(t, "the trash", l.admin().run("trash", "list"), kept.Name)
	l.admin().run("trash", "restore", "kept", "--yes")
	s.RunPod("user", harness.Mount("kept"), harness.On(l.first), asUser)
	equal(t, "the files from the trash", s.Exec("user", listPrivateFiles, "/kept"), files)
	l.deleteAll()
	l.admin().run("trash", "purge", "kept", "--yes")
	l.waitGoneFromServer(export, "key")
	equal(t, "what the node without the mount has there", outsider.Run(`ls -A "$1"`, share), "")
}

// waitGoneFromServer waits until no name in an export holds a word.
func (l nfsLab) waitGoneFromServer(export, word string) {
	l.t.Helper()
	l.s.Eventually(word+" to go from the server", func() error {
		if left := l.onServer(export, `find . -ignore_readdir_race -name "*$1*"`, word); left != "" {
			return fmt.Errorf("it has %s", left)
		}
		return nil
	})
}

func (l nfsLab) backUpAndRestore() {
	t, s := l.t, l.s
	useBucket(t, s)
	l.sharedClaim("site", l.sharedClass(squashed))
	l.runOnBoth(harness.Mount("site"), asUser)
	s.Exec("first", writePrivateFiles, "/site")
	files := s.Exec("first", listPrivateFiles, "/site")
	backup := points(s, "backup", "site")[0]
	s.Exec("second", "rm -f /site/link; echo later >/site/large")

	l.admin().run("restore", "site", "--at", backup.ShortID(), "--to", "copy", "--yes")
	s.RunPod("reader", harness.Mount("copy"), harness.On(l.second), asUser)
	equal(t, "whether the new volume is shared", pvinfo.Shared(s.WaitBound("copy")), true)
	equal(t, "the restored files", s.Exec("reader", listPrivateFiles, "/copy"), files)
	l.deleteAll()
}

func (l nfsLab) outlastAHang() {
	t, s := l.t, l.s
	l.sharedClaim("site", l.sharedClass(squashed))
	s.CreatePod("idle", harness.Mount("site"), harness.On(l.second))
	s.RunPod("writer", harness.Mount("site"), harness.On(l.second),
		harness.Script(`while :; do echo "$((n+=1))" >>/site/log; sleep 1; done`))
	s.WaitRunning("idle")
	containers := func() (ids string) {
		for _, node := range l.guests() {
			for _, container := range node.DriverPod().Status.ContainerStatuses {
				ids += fmt.Sprintln(container.ContainerID, container.Ready)
			}
		}
		return ids
	}
	before := containers()

	resume := l.first.HangNFS()
	contains(t, "the problem", l.waitShare(l.second, squashed, "offline"), "its server does not answer")
	lines := func() int64 { return number(s, l.onServer(squashed, `cat ./*"$1"_site/log | wc -l`, s.Namespace)) }
	held := lines()
	s.CreatePod("late", harness.Mount("site"), harness.On(l.second))
	s.CreateClaim("new", harness.Class(l.sharedClass(squashed)), harness.Access(corev1.ReadWriteMany))
	local := fill(s, "local", l.second)
	equal(t, "the local volume's file", local.ReadFile("file"), "local")
	erase(s, "local", local)
	s.WaitEvent("late", "FailedMount", "its server does not answer")
	contains(t, "the explanation", l.admin().run("explain", "pod/late"), "its server does not answer")
	s.DeletePod("idle")
	equal(t, "the lines that reached the server meanwhile", lines(), held)

	resume()
	s.WaitRunning("late")
	s.WaitBound("new")
	l.eventuallyPrints("late", fmt.Sprintf("sed -n %dp /site/log", held+3), fmt.Sprint(held+3))
	for i, line := range strings.Split(s.Exec("late", "cat /site/log"), "\n") {
		equal(t, "a line of the log", line, fmt.Sprint(i+1))
	}
	equal(t, "the drivers' containers", containers(), before)
	l.deleteAll()
	soak.Survived(t, "an NFS server that hangs under running pods", 1)
}

// recalledFiles lists the files whose delegations the server has asked back in vain so far.
const recalledFiles = `for inode in $(awk '$3 == "BREAKING" {sub(/.*:/, "", $6); print $6}' /proc/locks); do
	find . -ignore_readdir_race -inum "$inode"; done`

// outlastAClient cuts the power of a node that has read all the share's records.
func (l nfsLab) outlastAClient() {
	t, s := l.t, l.s
	l.sharedClaim("site", l.sharedClass(squashed))
	s.RunPod("before", harness.Mount("site"), harness.On(l.first))
	grow := func(total int64) {
		s.Exec("before", `head -c 1048576 /dev/urandom >>/site/file; sync /site/file`)
		s.Eventually("the volume to be measured", func() error {
			var list struct{ Items []struct{ UsedBytes int64 } }
			err := l.admin().decode(&list, "volumes")
			if err == nil && (len(list.Items) != 1 || list.Items[0].UsedBytes < total) {
				err = fmt.Errorf("the volumes are %+v", list.Items)
			}
			equal(t, "the files that wait for the dead node's lease", l.onServer(squashed, recalledFiles), "")
			return err
		})
	}
	grow(mebibyte)
	l.waitShare(l.second, squashed, "online") // for which that node reads all about the volume
	l.second.Kill()
	grow(2 * mebibyte)
	s.RunPod("after", harness.Mount("site"), harness.On(l.first))
	equal(t, "the file's size", number(s, s.Exec("after", "wc -c </site/file")), 2*mebibyte)

	began := time.Now()
	l.deleteAll()
	l.waitGoneFromServer(squashed, s.Namespace)
	t.Logf("the deletion took %v", time.Since(began).Round(time.Second))
	soak.Survived(t, "a power cut of one client of an NFS share", 1)
}
