//go:build e2e

package e2e

import (
	"path"
	"testing"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

func TestAPodReachesOnlyItsOwnVolume(t *testing.T) {
	s := parallel(t)
	node := s.SharedNodes(1)[0]
	decoy := makeDecoy(s, node, harness.DefaultDisk)
	own := fill(s, "own", node)
	s.Exec("own", `ln -s "$1" /own/absolute; ln -s "../$2" /own/relative`, decoy, path.Base(decoy))

	equal(t, "what the volume holds", s.Exec("own", "ls -A /own | xargs"), "absolute file relative")
	equal(t, "the neighbour's file, from the node", own.ReadFile("relative/file"), "decoy")
	for _, way := range []string{"/own/absolute", "/own/relative", "/own/../" + path.Base(decoy)} {
		refused(t, s, "own", "cat "+way+"/file", "No such file")
	}
	// This keeps the node's other users from a setuid program that a pod has left in its volume.
	equal(t, "the mode and owner of the disk's folder", node.Run(`stat -c '%a %u' "$1"`, own.Disk()), "700 0")

	erase(s, "own", own)
	equal(t, "the neighbour's file, once the links are erased", node.Run(`cat "$1/file"`, decoy), "decoy")
}
