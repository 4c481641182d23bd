package plugin

import (
	"strings"
	"testing"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/kubetest"
)

func TestProgressWithNoTerminalIsAFewPlainLines(t *testing.T) {
	var out strings.Builder
	m, start := moveMeter{out: &out}, time.Now()
	for tick := range int64(100) {
		status := movestore.Summary{Phase: v1alpha1.MoveCopying, Bytes: tick / 4 << 20, Total: 30 << 20}
		if tick > 90 {
			status.Waiting = "for \x1b[2J"
		}
		m.show(status, start.Add(time.Duration(tick)*movePoll))
	}
	const want = `  copying 0 of 30Mi
  copying 10Mi of 30Mi, 1Mi/s, 21s left
  copying 20Mi of 30Mi, 1Mi/s, 11s left
  waiting for \x1b[2J
`
	if out.String() != want {
		t.Errorf("got\n%swant\n%s", &out, want)
	}
}

func TestMoveRefusesBadArguments(t *testing.T) {
	for args, want := range map[string]string{
		"":                  "either claims or --from",
		"data --from a":     "either claims or --from",
		"data --to=":        "empty",
		"data --list":       "--list lists every move",
		"data --rate 50":    "such as 50Mi",
		"data --rate -1Mi":  "such as 50Mi",
		"data --rate 50MB":  "such as 50Mi",
		"data --rate 1e100": "such as 50Mi",
	} {
		root := (&app{}).rootCommand()
		root.SetArgs(strings.Fields("move --kubeconfig=" + t.TempDir() + "/none " + args))
		if err := root.Execute(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("move %s: got %v, want %q", args, err, want)
		}
	}
}

func TestCancelFindsOnlyTheNamedOneOfMovesThatAreNotPlannedYet(t *testing.T) {
	api := kubetest.NewServer(t)
	for _, name := range []string{"a", "b"} {
		m := &v1alpha1.VolumeMove{Spec: v1alpha1.VolumeMoveSpec{Claims: []volume.Claim{{Namespace: "n", Name: name}}}}
		m.Name = "move-" + name
		api.Put(m)
	}
	r := moveRun{moves: movestore.New(api.Client, "ours")}
	r.request.Claims = []volume.Claim{{Namespace: "n", Name: "b"}}
	if steps, err := r.toCancel(t.Context()); err != nil || len(steps) != 1 || steps[0].Move != "move-b" {
		t.Errorf("got %+v, %v", steps, err)
	}
}
