package volume

import (
	"errors"
	"path/filepath"
	"strings"
	"testing"
	"text/template"

	"pgregory.net/rapid"
)

const safePrefix = "{{ .PVC.Namespace }}/{{ .PVC.Name }}/"

func directory(pattern string, details ClaimDetails, more ...string) (string, error) {
	parameters := map[string]string{"pathPattern": pattern, claimNamespaceKey: "ns", claimNameKey: "claim"}
	for i := 0; i < len(more); i += 2 {
		parameters[more[i]] = more[i+1]
	}
	class, err := ParseClass(parameters)
	if err != nil {
		return "", err
	}
	return class.Directory("pvc-1", func() (ClaimDetails, error) { return details, nil })
}

func TestPatterns(t *testing.T) {
	details := ClaimDetails{
		UID: "u1", Labels: map[string]string{"app": "db"}, Annotations: map[string]string{"a.io/dir": "../../other"},
	}
	for pattern, want := range map[string]string{
		"":                           "pvc-1_ns_claim",
		safePrefix:                   "ns/claim",
		safePrefix + "{{.PVName}}\n": "ns/claim/pvc-1",
		safePrefix + "{{ .PVC.Labels.app }}//./{{ .PVC.UID }}": "ns/claim/db/u1",
		safePrefix + `{{ index .PVC.Labels "app" }}`:           "ns/claim/db",
	} {
		if got, err := directory(pattern, details); got != want {
			t.Errorf("%q gives %q, %v; want %q", pattern, got, err, want)
		}
	}
	for pattern, want := range map[string]string{
		safePrefix + "../../other":                             `".." is not allowed`,
		safePrefix + `{{ index .PVC.Annotations "a.io/dir" }}`: `".." is not allowed`,
		safePrefix + "{{ .PVC.Labels.tier }}":                  `"tier"`,
		`shared/{{ index .PVC.Labels "tier" }}`:                `"tier"`,
		safePrefix + "{{ range 100000 }}x{{ end }}":            "at most 1024 bytes",
		"{{ .PVC.Namespace }}/{{ .PVC.Name }}":                 unsafePatternKey,
		"{{ .PVC.Name ":                                        "pathPattern",
		"{{ .Claim }}":                                         "Claim",
	} {
		if got, err := directory(pattern, details); !errors.Is(err, ErrInvalid) ||
			!strings.Contains(err.Error(), want) {
			t.Errorf("%q gives %q, %v; want an error with %q", pattern, got, err, want)
		}
	}
}

func TestAFallbackGivesThePathThatLocalPathDoes(t *testing.T) {
	patterns := []string{
		`{{ with .PVC.Labels.app }}{{ . }}{{ else }}none{{ end }}`,
		`{{ if .PVC.Annotations.app }}{{ .PVC.Annotations.app }}/{{ end }}data`,
		`{{ or .PVC.Labels.app .PVC.Annotations.app .PVName }}`,
		`{{ or (index .PVC.Annotations "app") "none" }}/`,
		`{{ with $app := index .PVC.Labels "app" }}{{ $app }}{{ end }}`,
		`{{ if eq (index .PVC.Labels "app") "db" }}fast{{ else if not .PVC.Labels.app }}none{{ end }}`,
		`data{{ index .PVC.Labels "app" }}`,
		`{{ index .PVC.Labels "app" }}`,
	}
	values := []map[string]string{nil, {"other": "x"}, {"app": ""}, {"app": "db"}}
	for _, pattern := range patterns {
		for i := range len(values) * len(values) {
			details := ClaimDetails{Labels: values[i%len(values)], Annotations: values[i/len(values)]}
			// local-path runs a plain template on the claim's metadata.
			var theirs strings.Builder
			data := map[string]any{"PVName": "pvc-1", "PVC": details}
			if err := template.Must(template.New("").Parse(pattern)).Execute(&theirs, data); err != nil {
				t.Fatal(err)
			}
			want := filepath.Join("ns/claim", theirs.String())
			if got, err := directory(safePrefix+pattern, details); got != want {
				t.Errorf("%s gives %q, %v for %+v; want %q", pattern, got, err, details, want)
			}
		}
	}
}

func TestThePrefixRuleIsLiftedByParameterElseByAnnotation(t *testing.T) {
	annotated := ClaimDetails{ClassAnnotations: map[string]string{unsafePatternKey: "true"}}
	if got, err := directory("/{{ .PVC.Name }}", annotated); got != "claim" {
		t.Errorf("got %q, %v", got, err)
	}
	for _, parameter := range []string{"false", "junk"} {
		if _, err := directory("x", annotated, unsafePatternKey, parameter); !errors.Is(err, ErrInvalid) {
			t.Errorf("with %s: %v", parameter, err)
		}
	}
}

func TestNoAnnotationLeadsOutOfTheDisk(t *testing.T) {
	piece := rapid.SampledFrom([]string{"/", "..", ".", "a", MetaDir, "\n", " ", "\x00", "../"})
	rapid.Check(t, func(t *rapid.T) {
		details := ClaimDetails{
			Annotations: map[string]string{"dir": strings.Join(rapid.SliceOfN(piece, 0, 8).Draw(t, "pieces"), "")},
		}
		got, err := directory("{{ .PVC.Annotations.dir }}", details, unsafePatternKey, "true")
		if err == nil && (!filepath.IsLocal(got) || filepath.Clean(got) != got || got == "." ||
			strings.HasPrefix(got+"/", MetaDir+"/")) {
			t.Fatalf("got %q", got)
		}
	})
}

func TestHowLongDeletedDataIsKept(t *testing.T) {
	for text, want := range map[string]int64{
		"7d": 604800, "24h": 86400, "1d12h": 129600, "1.5h": 5400, "90s": 90, "0": 0,
	} {
		if class, err := ParseClass(map[string]string{"keepDeletedFor": text}); class.KeepSeconds != want ||
			err != nil {
			t.Errorf("%s is %d s, %v", text, class.KeepSeconds, err)
		}
	}
	for _, text := range []string{"", "7", "-1h", "1w", "d", "999999d"} {
		if _, err := ParseClass(map[string]string{"keepDeletedFor": text}); !errors.Is(err, ErrInvalid) {
			t.Errorf("%q: %v", text, err)
		}
	}
}
