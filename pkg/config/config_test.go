package config

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"unicode/utf16"
)

const sample = `{
  "nodePathMap": [
    {"node": "DEFAULT_PATH_FOR_NON_LISTED_NODES", "paths": ["/srv/any"]},
    {"node": "big", "paths": ["/srv/a/", "/srv//b"]},
    {"node": "gw", "paths": []},
    {"node": "edge"}
  ],
  "cmdTimeoutSeconds": 30
}`

func TestTheSameFileAsPeopleSaveIt(t *testing.T) {
	wide := []byte{0xff, 0xfe}
	for _, unit := range utf16.Encode([]rune(sample)) {
		wide = append(wide, byte(unit), byte(unit>>8))
	}
	for name, text := range map[string]string{
		"clean": sample, "CRLF": strings.ReplaceAll(sample, "\n", "\r\n"), "BOM": "\ufeff" + sample,
		"UTF-16":     string(wide),
		"other case": strings.NewReplacer("nodePathMap", "NODEPATHMAP", `"paths"`, `"Paths"`).Replace(sample),
		"padded":     strings.Replace(sample, `"big"`, `" big "`, 1),
	} {
		config, warnings, err := Parse([]byte(text))
		if err != nil || len(warnings) > 0 {
			t.Fatalf("%s: %v, %q", name, err, warnings)
		}
		const want = "[/srv/any] [/srv/a /srv/b] [] []"
		if got := fmt.Sprint(config.Paths("other"), config.Paths("big"), config.Paths("gw"),
			config.Paths("edge")); got != want {
			t.Errorf("%s: got %s, want %s", name, got, want)
		}
	}
}

func TestBadFilesAreRefusedWithTheCause(t *testing.T) {
	node := func(paths string) string { return `{"nodePathMap": [{"node": "n", "paths": ` + paths + `}]}` }
	for text, want := range map[string]string{
		"":                           "line 1",
		"null":                       "no nodePathMap",
		`{"nodePathMaps": []}`:       `unknown key "nodePathMaps"`,
		"{\n\"nodePathMap\": [],\n}": "line 3",
		node(`"/srv"`):               "a list in [ ]",
		node(`[""]`):                 `node "n": empty path`,
		node(`["srv"]`):              "absolute",
		node(`["/a/.."]`):            "other than /",
		node(`["/a", "/a/"]`):        "twice",
		`{"nodePathMap": [], "memoryDisks": ["ram"]}`: "memoryDisks: path",
		node(`["/a "]`):                                 "space",
		node("[\"/caf\xe9\"]"):                          "UTF-8",
		node(`["/a"], "Paths": []`):                     `"Paths" is given twice`,
		node(`[]}, {"node": "n"`):                       `node "n" is listed twice`,
		node(`[]}, {"paths": ["/a"]`):                   "entry 2",
		`{"nodePathMap": [], "teardownCommand": "/rm"}`: "teardownCommand is not supported",
		strings.Repeat(" ", MaxBytes+1):                 "over",
		strings.Repeat("[", 100000):                     "depth",
	} {
		if _, _, err := Parse([]byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.80q: got %v, want %q", text, err, want)
		}
	}
}

func TestPathsOfClasses(t *testing.T) {
	const classes = `"storageClassConfigs": {
		"fast": {"nodePathMap": [{"node": "n", "paths": ["/nvme"]}]},
		"slow": {"nodePathMap": [{"node": "DEFAULT_PATH_FOR_NON_LISTED_NODES", "paths": ["/hdd"]}]}}`
	config, _, err := Parse([]byte("{" + classes + "}"))
	if err != nil {
		t.Fatal(err)
	}
	here, _ := config.ClassPaths("n", "fast")
	elsewhere, _ := config.ClassPaths("m", "fast")
	if got := fmt.Sprint(here, elsewhere, config.Paths("n")); got != "[/nvme] [] [/hdd /nvme]" {
		t.Errorf("got %s", got)
	}
	if _, err := config.ClassPaths("n", "other"); err == nil || !strings.Contains(err.Error(), "fast, slow") {
		t.Errorf("an unlisted class: %v", err)
	}
	config, _, _ = Parse([]byte(`{"nodePathMap": [{"node": "n", "paths": ["/rest"]}], ` + classes + "}"))
	if paths, err := config.ClassPaths("n", "other"); !slices.Equal(paths, []string{"/rest"}) {
		t.Errorf("an unlisted class gets %q, %v", paths, err)
	}
}

func TestABadEditKeepsTheLastGoodOneAndIsReportedOnce(t *testing.T) {
	var log []string
	reloader := Reloader{
		Source: "config.json",
		Apply:  func(c *Config, _ []byte) { log = append(log, fmt.Sprint(c.Paths("big"))) },
		Report: func(problem string) { log = append(log, problem[:23]) },
	}
	for _, text := range []string{
		sample, sample, "{", "{", strings.Replace(sample, `"paths": ["/srv/a/"`, `"path": 1, "paths": ["/c"`, 1),
	} {
		_ = reloader.Load([]byte(text))
	}
	if want := []string{
		"[/srv/a /srv/b]", "config.json is not used", "[/c /srv/b]", "config.json is in use, ",
	}; !slices.Equal(log, want) {
		t.Errorf("got %q, want %q", log, want)
	}
}

func TestANameThatNoNodeCanHaveGetsAWarning(t *testing.T) {
	for _, name := range []string{"Big", "big.", "ｂｉｇ", strings.ToLower(anyNode)} {
		_, warnings, err := Parse([]byte(strings.Replace(sample, "big", name, 1)))
		if err != nil || len(warnings) != 1 || !strings.Contains(warnings[0], name) {
			t.Errorf("%s: %q, %v", name, warnings, err)
		}
	}
}
