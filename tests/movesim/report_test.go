package movesim

import (
	"strings"
	"testing"
)

func TestADestinationCannotPutAnotherVolumeIntoThePV(t *testing.T) {
	simulate(t, 1, func(w *world) {
		w.do(func() {
			w.afterWrite = func() {
				said := w.plugins["b"].Annotations
				for key, reports := range said {
					said[key] = strings.ReplaceAll(reports, `-log"`, `-neighbour"`)
				}
			}
		})
		w.expect("the reason", w.finish(w.begin(w.spec("a", "b"))).Reason, "-neighbour, which is no copy of volume")
	})
}
