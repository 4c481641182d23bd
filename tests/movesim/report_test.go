package movesim

import (
	"strings"
	"testing"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

func TestADestinationCannotPutAnotherVolumeIntoThePV(t *testing.T) {
	simulate(t, 1, func(w *world) {
		w.do(func() {
			w.afterWrite = func() {
				said := w.statuses["b"].Status.Moves
				for key, report := range said {
					report.Arrived.ID = volume.ID(strings.Replace(string(report.Arrived.ID), "-log", "-neighbour", 1))
					said[key] = report
				}
			}
		})
		w.expect("the reason", w.finish(w.begin(w.spec("a", "b"))).Reason, "-neighbour, which is no copy of volume")
	})
}
