//go:build e2e

package e2e

import (
	"fmt"
	"strconv"
	"testing"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

const (
	plantTree = `cd "/$1"; mkdir -p dir/empty; head -c 300000 /dev/urandom >dir/random; echo text >"a name"
		ln dir/random hard; ln -s dir/random soft; mkfifo fifo; truncate -s 1M sparse
		chown 12:34 dir hard; chmod 2750 dir; chmod 600 hard; touch -d '2001-02-03 04:05:06' hard`
	describeTree = `cd "/$1"; find . -mindepth 1 ! -name lost+found | sort | while read -r name; do
			stat -c '%N %F %a %u:%g' "$name"
			[ ! -f "$name" ] || { stat -c '%h links, %s bytes, of %Y' "$name"; md5sum <"$name"; }
		done`
)

func TestClonesAndRestoresHoldTheSourcesFiles(t *testing.T) {
	s := parallel(t)
	node := s.SharedNodes(2)[1]
	classes := map[string]string{"soft": harness.ShippedClass, "hard": harness.SizedClass}
	for name, class := range classes {
		s.CreateClaim(name, harness.Class(class))
	}
	s.RunPod("sources", harness.On(node), harness.Mount("soft"), harness.Mount("hard"))

	want, mounts := map[string]string{}, []harness.PodOption{harness.On(node)}
	for from := range classes {
		s.Exec("sources", plantTree, from)
		tree := s.Exec("sources", describeTree, from)
		contains(t, "the source's files", tree, "2 links, 300000 bytes")
		s.TakeSnapshot(from, from)
		s.Exec("sources", `echo later >"/$1/later"`, from)
		later := s.Exec("sources", describeTree, from)
		for to, class := range classes {
			restored, clone := from+"-restored-"+to, from+"-cloned-"+to
			s.CreateClaim(restored, harness.Class(class), harness.Size("64Mi"), harness.FromSnapshot(from))
			s.CreateClaim(clone, harness.Class(class), harness.CloneOf(from))
			want[restored], want[clone] = tree, later
			mounts = append(mounts, harness.Mount(restored), harness.Mount(clone))
		}
	}
	s.RunPod("copies", mounts...)
	for claim, tree := range want {
		equal(t, "the files of "+claim, s.Exec("copies", describeTree, claim), tree)
	}

	// A copy has its own class and size, and its own data.
	s.Exec("copies", "for claim in hard-restored-hard soft-restored-hard hard-cloned-soft; "+
		"do head -c 33554432 /dev/zero >/$claim/hard; done")
	refused(t, s, "copies", "dd if=/dev/zero of=/soft-cloned-hard/more bs=1M count=32", "No space left")
	equal(t, "the size of the source's file", s.Exec("sources", "stat -c %s /hard/hard"), "300000")
}

func TestClonesAndRestoresOfARawDevice(t *testing.T) {
	s := parallel(t)
	node := s.SharedNodes(1)[0]
	const sum = `head -c 16777216 "/dev/$1" | md5sum`
	s.CreateClaim("source", rawBlock)
	s.RunPod("source", harness.On(node), harness.Device("source"))
	s.Exec("source", "dd if=/dev/urandom of=/dev/source bs=1M seek=13 count=3 conv=fsync")
	want := s.Exec("source", sum, "source")

	s.TakeSnapshot("snapshot", "source")
	s.CreateClaim("restored", rawBlock, harness.Size("32Mi"), harness.FromSnapshot("snapshot"))
	s.CreateClaim("clone", rawBlock, harness.CloneOf("source"))
	s.RunPod("copies", harness.On(node), harness.Device("restored"), harness.Device("clone"))

	equal(t, "the clone", s.Exec("copies", sum, "clone"), want)
	equal(t, "the restored device", s.Exec("copies", sum, "restored"), want)
	equal(t, "its size", s.Exec("copies", "blockdev --getsize64 /dev/restored"), strconv.Itoa(32<<20))
	deletePods(s)
}

func TestSnapshotOutlivesItsSourceAndItsObjects(t *testing.T) {
	s := parallel(t)
	node := s.SharedNodes(1)[0]
	source := fill(s, "source", node)
	s.CreateSnapshot("first", "source", s.CreateSnapshotClass("5s", "Retain"))
	s.WaitSnapshot("first")
	name, content := nameOnDisk(s, "first"), s.SnapshotStatus("first", "boundVolumeSnapshotContentName")
	handle := kubectl(s, "get", "volumesnapshotcontent", content, "--output=jsonpath={.status.snapshotHandle}")
	erase(s, "source", source)
	s.DeleteSnapshot("first")
	kubectl(s, "delete", "volumesnapshotcontent", content)

	s.Must(s.Apply(fmt.Sprintf(`
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotContent
metadata: {name: %[1]s}
spec: {driver: localpath.csi, deletionPolicy: Delete, source: {snapshotHandle: %[2]q},
  volumeSnapshotRef: {namespace: %[1]s, name: again}}
---
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshot
metadata: {name: again, namespace: %[1]s}
spec: {source: {volumeSnapshotContentName: %[1]s}}`, s.Namespace, handle)))
	s.WaitSnapshot("again")
	s.CreateClaim("restored", harness.FromSnapshot("again"))
	s.RunPod("restored", harness.On(node), harness.Mount("restored"))
	equal(t, "the restored file", s.Exec("restored", "cat /restored/file"), "source")

	contains(t, "the snapshot's traces", node.Traces(source.Disk(), name), name)
	s.DeleteSnapshot("again")
	s.WaitNoTrace(node, source.Disk(), name)
}

func TestDeletedSnapshotStaysOnlyForItsClaims(t *testing.T) {
	s := parallel(t)
	node := s.SharedNodes(1)[0]
	s.CreateClaim("source", harness.SelectedNode(node))
	s.WaitBound("source")
	s.TakeSnapshot("snapshot", "source")
	never := s.CreateClass(harness.Parameters(map[string]string{"misspelt": "yes"}))
	s.CreateClaim("begun", harness.Class(never), harness.FromSnapshot("snapshot"), harness.SelectedNode(node))
	s.WaitEvent("begun", "ProvisioningFailed", "misspelt")

	kubectl(s, "--namespace", s.Namespace, "delete", "volumesnapshot", "snapshot", "--wait=false")
	s.WaitEvent("snapshot", "SnapshotDeletePending")
	s.DeleteClaim("begun")
	kubectl(s, "--namespace", s.Namespace, "wait", "volumesnapshot", "snapshot", "--for=delete", "--timeout=4m")
}
