// Package chart checks the chart against the rest of the repository.
package chart

import (
	"encoding/json"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/util/version"
)

const sidecarsModule = "../lab/tools/sidecars"

var (
	toolLine      = regexp.MustCompile(`(?m)^\t(\S+)/cmd/(\S+)$`)
	sidecarImage  = regexp.MustCompile(`/sig-storage/([a-z-]+):(v[0-9.]+)`)
	pseudoVersion = regexp.MustCompile(`\d{14}-[0-9a-f]{12}$`)
	releaseNotes  = regexp.MustCompile(`# Release notes for (v[0-9.]+)`)
)

// The lab builds the sidecars from source and gives them the manifest's tags, so no cluster test would see a
// difference.
func TestShippedSidecarsAreTheOnesThatTheLabBuilds(t *testing.T) {
	built := map[string]string{}
	for _, tool := range toolLine.FindAllStringSubmatch(read(t, path.Join(sidecarsModule, "go.mod")), -1) {
		built[tool[2]] = release(t, tool[1])
	}
	named := map[string]bool{}
	for _, file := range []string{
		"../../deploy/install.yaml", "../../deploy/install-snapshots.yaml", "../harness/snapshot.go",
	} {
		for _, image := range sidecarImage.FindAllStringSubmatch(read(t, file), -1) {
			name, tag := image[1], image[2]
			named[name] = true
			if tag != built[name] {
				t.Errorf("%s has %s:%s, but %s builds %q", file, name, tag, sidecarsModule, built[name])
			}
		}
	}
	if len(named) == 0 || len(named) != len(built) {
		t.Errorf("the images in use are %v, but the lab builds %v", named, built)
	}
}

// release names the release that the lab pins a module to. Go can pin node-driver-registrar only by commit, since its
// module path lacks /v2. The newest release notes in that commit then name it.
func release(t *testing.T, module string) string {
	t.Helper()
	pin := regexp.MustCompile(regexp.QuoteMeta(module) + ` (v\S+)`).
		FindStringSubmatch(read(t, path.Join(sidecarsModule, "go.mod")))
	if pin == nil {
		t.Fatalf("%s does not require %s", sidecarsModule, module)
	}
	if !pseudoVersion.MatchString(pin[1]) {
		return pin[1]
	}
	var source struct{ Dir string }
	out, err := exec.CommandContext(t.Context(), "go", "-C", sidecarsModule, "mod", "download", "-json",
		module).Output()
	if err != nil || json.Unmarshal(out, &source) != nil {
		t.Fatalf("download %s: %v: %s", module, err, out)
	}
	files, _ := filepath.Glob(filepath.Join(source.Dir, "CHANGELOG", "*.md")) // the pattern is valid
	var releases []string
	for _, file := range files {
		for _, notes := range releaseNotes.FindAllStringSubmatch(read(t, file), -1) {
			releases = append(releases, strings.TrimRight(notes[1], "."))
		}
	}
	if len(releases) == 0 {
		t.Fatalf("%s has no release notes: pin it to a release", source.Dir)
	}
	return slices.MaxFunc(releases, func(a, b string) int {
		order, _ := version.MustParseGeneric(a).Compare(b) // b has matched the same pattern
		return order
	})
}

func read(t *testing.T, file string) string {
	t.Helper()
	text, err := os.ReadFile(file)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}
