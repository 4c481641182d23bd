package history

import (
	"os"
	"regexp"
	"slices"
	"testing"

	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func TestAlertsAndManualNameRealMetrics(t *testing.T) {
	for _, file := range []string{"../../../deploy/alerts.yaml", "../../../docs/monitoring.md"} {
		text, err := os.ReadFile(file)
		testenv.Must(t, err)
		names := regexp.MustCompile(`localpath_(?:backup|snapshot)_(\w+)`).FindAllStringSubmatch(string(text), -1)
		if len(names) == 0 {
			t.Errorf("%s names none", file)
		}
		for _, name := range names {
			if !slices.ContainsFunc(gauges, func(g gauge) bool { return g.name == name[1] }) {
				t.Errorf("%s names %s, which is not served", file, name[0])
			}
		}
	}
}
