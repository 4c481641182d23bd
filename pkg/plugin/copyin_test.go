package plugin

import (
	"io"
	"strings"
	"testing"
)

func TestAdoptRefusesFlagsThatDoNotGoTogether(t *testing.T) {
	for args, want := range map[string]string{
		"data --release":                "--release goes with --copy",
		"--copy":                        "takes the names of claims",
		"--copy pv/one":                 "takes the names of claims",
		"--copy --all":                  "--all does not go with --copy",
		"--copy data --undo --release":  "not both",
		"--copy data --discard-writes":  "goes with --undo",
		"--copy data --undo --size=1Gi": "--size is for new volumes",
	} {
		root := (&app{out: io.Discard, errOut: io.Discard}).rootCommand()
		root.SetArgs(append([]string{"adopt", "--kubeconfig=" + t.TempDir() + "/none"}, strings.Fields(args)...))
		if err := root.Execute(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", args, err, want)
		}
	}
}
