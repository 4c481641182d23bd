//go:build e2e

package e2e

import (
	"fmt"
	"testing"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

func TestSnapshotsFollowAMoveAndOutliveTheOldNode(t *testing.T) {
	s := parallel(t)
	s.NeedSnapshots()
	from, to := s.AddNode(harness.NodeConfig{}), s.SharedNodes(1)[0]
	fill(s, "data", from)
	scheduled := points(s, "snapshot", "data")[0]
	s.Exec("data", "echo second >/data/file")
	s.TakeSnapshot("kept", "data")
	s.Exec("data", "echo third >/data/file")
	s.DeletePod("data")

	localpath(s, "move", "data", "--to", to.Name, "--yes")
	s.Eventually("the old node to give its snapshots up", func() error {
		const list = `find "$1/.localpath" -path '*/snapshots/*' -prune -print -o -name leaving -print`
		if left := from.Run(list, harness.DefaultDisk); left != "" {
			return fmt.Errorf("it has %s", left)
		}
		return nil
	})
	from.Kill()

	s.CreateClaim("restored", harness.FromSnapshot("kept"))
	s.RunPod("restored", harness.Mount("restored"))
	equal(t, "the restored file", s.Exec("restored", "cat /restored/file"), "second")
	equal(t, "the scheduled snapshots", len(points(s, "snapshots", "data")), 1)
	for word, want := range map[string]string{scheduled.ShortID(): "data", "kept": "second"} {
		localpath(s, "revert", "data", word, "--yes")
		equal(t, "the file as of "+word, to.Run(`cat "$1/file"`, s.WaitVolume("data").Path), want)
	}

	content := s.SnapshotStatus("kept", "boundVolumeSnapshotContentName")
	id := kubectl(s, "get", "volumesnapshotcontent", content, "--output=jsonpath={.status.snapshotHandle}")
	const has = `test -e "$1/.localpath/snapshots/$2" && echo yes || echo no`
	equal(t, "the new node has the data", to.Run(has, harness.DefaultDisk, id), "yes")
	s.DeleteSnapshot("kept")
	kubectl(s, "wait", "--for=delete", "volumesnapshotcontent", content)
	equal(t, "it has it after the deletion", to.Run(has, harness.DefaultDisk, id), "no")
}
