package main

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

const testRows = `full:
  - {match: needs ssh, skip: No ssh}
  - {lab: native}
`

func spec(name, state, message string) result {
	r := result{ContainerHierarchyTexts: []string{"[Suite]"}, LeafNodeText: name, State: state}
	r.Failure.Message = message
	return r
}

func ginkgoReport(specs ...result) string {
	text, _ := json.Marshal([]map[string]any{{"SpecReports": specs}})
	return string(text)
}

// load reads a folder with two listed cases of the soft class, one volume of it, and the given files.
func load(t *testing.T, files map[string]string) (string, []*testCase) {
	t.Helper()
	folder := t.TempDir()
	common := map[string]string{
		"cases.yaml":               testRows,
		"soft.cases.json":          ginkgoReport(spec("stores", passed, ""), spec("needs ssh", passed, "")),
		"native.storageclasses":    "copy soft\nother \n",
		"native.persistentvolumes": "pv-1 copy Filesystem dir\npv-2 copy Block image\npv-3 other Filesystem quota\n",
	}
	for _, set := range []map[string]string{common, files} {
		for name, text := range set {
			if err := os.WriteFile(filepath.Join(folder, name), []byte(text), 0o600); err != nil {
				t.Fatal(err)
			}
		}
	}
	rows, err := readRows(filepath.Join(folder, "cases.yaml"), "full")
	if err != nil {
		t.Fatal(err)
	}
	cases, err := readCases(folder, rows)
	if err != nil {
		t.Fatal(err)
	}
	return folder, cases
}

func TestReport(t *testing.T) {
	pass, timeout := ginkgoReport(spec("stores", passed, "")), ginkgoReport(spec("stores", "failed", "Timed out"))
	wrong := ginkgoReport(spec("stores", "failed", "wrong content"))
	const first, second = "native.soft.1.json", "native.soft.2.json"
	for name, test := range map[string]struct {
		files         map[string]string
		line, problem string
		rerun         bool
	}{
		"a pass":       {files: map[string]string{first: pass}, line: "| Passed | 1 |"},
		"our skip":     {files: map[string]string{first: pass}, line: "| Skipped by us: No ssh | 1 |"},
		"a failure":    {files: map[string]string{first: wrong}, line: "| Failed | 1 |", problem: "wrong content"},
		"a timeout":    {files: map[string]string{first: timeout}, problem: "Timed out", rerun: true},
		"a rerun":      {files: map[string]string{first: timeout, second: pass}, line: "after a timeout | 1 |"},
		"a flaky case": {files: map[string]string{first: wrong, second: pass}, line: "after a failure | 1 |"},
		"no report":    {line: "| Not run | 1 |", problem: "not run"},
		"out of focus": {
			files: map[string]string{first: ginkgoReport(spec("stores", skipped, ""))}, problem: "not run",
		},
		"the suite's skip": {
			files: map[string]string{first: ginkgoReport(spec("stores", skipped, "No RWX -- skipping"))},
			line:  "| Skipped by the suite: No RWX | 1 |",
		},
		"a wrong backend": {
			files:   map[string]string{first: pass, "native.persistentvolumes": "pv-1 copy Filesystem image\n"},
			problem: `had the backend "image"`,
		},
		"no volume": {files: map[string]string{first: pass, "native.persistentvolumes": ""}, problem: "no volume"},
	} {
		t.Run(name, func(t *testing.T) {
			folder, cases := load(t, test.files)
			var out strings.Builder
			err := report(&out, folder, cases, []string{"native"})
			if (err == nil) != (test.problem == "") || err != nil && !strings.Contains(err.Error(), test.problem) {
				t.Errorf("got the error %v, want %q", err, test.problem)
			}
			if !strings.Contains(out.String(), test.line) {
				t.Errorf("no %q in\n%s", test.line, &out)
			}
			if focus := pending(cases, true, "native", "soft"); (focus == `\[Suite\] stores$`) != test.rerun {
				t.Errorf("the cases to rerun are %q", focus)
			}
		})
	}
}
