//go:build e2e

package e2e

import (
	"fmt"
	"testing"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

// writer is a pod that appends numbered lines to its volume, and ends at the first failed write.
type writer struct {
	s         *harness.Scenario
	name      string
	container string
	volume    harness.Volume
}

func startWriter(s *harness.Scenario, name string, node *harness.Node) writer {
	s.CreateClaim(name)
	pod := s.RunPod(name, harness.Mount(name), harness.On(node),
		harness.Script(`n=0; while :; do n=$((n + 1)); echo $n >>/`+name+`/lines; sleep 0.1; done`))
	return writer{s: s, name: name, container: harness.Container(pod, "main").ContainerID, volume: s.WaitVolume(name)}
}

// checkUndisturbed checks that the first container still writes to the disk, and that no line is missing there.
func (w writer) checkUndisturbed(t *testing.T) {
	t.Helper()
	lastLine := func() string {
		return w.volume.Node.Run(`awk '$1 != NR {print "line " NR " is " $1; exit 1} END {print NR}' "$1/lines"`,
			w.volume.Path)
	}
	before := lastLine()
	w.s.Eventually(w.name+" to write on", func() error {
		if lastLine() == before {
			return fmt.Errorf("it is still at line %s", before)
		}
		return nil
	})
	equal(t, "the container of "+w.name, harness.Container(w.s.Pod(w.name), "main").ContainerID, w.container)
}
