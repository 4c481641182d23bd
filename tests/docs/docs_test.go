package docs

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

const repo = "../.."

var (
	link       = regexp.MustCompile(`\]\(([^)\s]+)\)`)
	heading    = regexp.MustCompile(`(?m)^#+ (.+)$`)
	notInSlug  = regexp.MustCompile(`[^\pL\d _-]`)
	inlineCode = regexp.MustCompile("`[^`]+`")
	// A program where a command may begin, and its arguments up to a pipe, a redirection or a comment.
	invocation = regexp.MustCompile("(?:^|[$|`] ?|&& |-- )(kubectl localpath|localpath-csi) ([^|&<>#`]+)")
	flag       = regexp.MustCompile(`^--?[a-zA-Z][\w-]*`)
)

func pages(t *testing.T) []Page {
	t.Helper()
	all, err := Read(repo)
	if err != nil || len(all) == 0 {
		t.Fatalf("found no page: %v", err)
	}
	return all
}

func TestLinksResolve(t *testing.T) {
	all := pages(t)
	anchors := map[string]bool{}
	for _, page := range all {
		for _, title := range heading.FindAllStringSubmatch(page.Prose, -1) {
			slug := strings.ReplaceAll(notInSlug.ReplaceAllString(strings.ToLower(title[1]), ""), " ", "-")
			anchors[page.Path+"#"+slug] = true
		}
	}
	for _, page := range all {
		for _, match := range link.FindAllStringSubmatch(page.Prose, -1) {
			if strings.Contains(match[1], "://") {
				continue
			}
			file, anchor, _ := strings.Cut(match[1], "#")
			target := page.Path
			if file != "" {
				target = filepath.Join(filepath.Dir(page.Path), file)
			}
			if _, err := os.Stat(target); err != nil || anchor != "" && !anchors[target+"#"+anchor] {
				t.Errorf("%s links to %s, which does not exist", page.Path, match[1])
			}
		}
	}
}

// A reader can then tell by the prompt which commands are run on a cluster.
func TestOnlyConsoleBlocksHavePrompts(t *testing.T) {
	isCommand := func(line string) bool { return strings.HasPrefix(line, "$ ") }
	for _, page := range pages(t) {
		for _, block := range page.Blocks {
			switch first := slices.IndexFunc(block.Lines, isCommand); {
			case block.Language == "console" && first != 0:
				t.Errorf("%s:%d: a console block must begin with a command", page.Path, block.Line)
			case block.Language != "console" && first >= 0:
				t.Errorf("%s:%d: a prompt outside a console block, which no test runs", page.Path, block.Line)
			}
		}
	}
}

// Console blocks run beside the other cluster tests.
func TestConsoleBlocksLeaveTheClusterAlone(t *testing.T) {
	clusterWide := regexp.MustCompile(`^\$ .*( (adopt|recover|forget|cordon|drain|--from)\b|deploy/install)`)
	for _, page := range pages(t) {
		for _, block := range page.Blocks {
			if slices.ContainsFunc(block.Lines, clusterWide.MatchString) {
				t.Errorf("%s:%d: this changes the whole cluster, so it belongs in an sh block", page.Path, block.Line)
			}
		}
	}
}

func TestCommandsAndFlagsExist(t *testing.T) {
	help := buildPrograms(t)
	checked := 0
	for _, page := range pages(t) {
		if filepath.Base(page.Path) == "CHANGELOG.md" { // it also names what is gone
			continue
		}
		code := inlineCode.FindAllString(page.Prose, -1)
		for _, block := range page.Blocks {
			if block.Language == "sh" || block.Language == "console" {
				code = append(code, block.Lines...)
			}
		}
		for _, line := range code {
			for _, match := range invocation.FindAllStringSubmatch(line, -1) {
				checked++
				if word := unknownWord(help, match[1], strings.Fields(match[2])); word != "" {
					t.Errorf("%s: %s has no %s, in: %s", page.Path, match[1], word, line)
				}
			}
		}
	}
	if checked == 0 {
		t.Fatal("found no command")
	}
	for _, wrong := range []string{"trash empty", "move data --too node2"} {
		if unknownWord(help, "kubectl localpath", strings.Fields(wrong)) == "" {
			t.Errorf("the check accepts %q", wrong)
		}
	}
}

// helpFunc returns the --help of a program's subcommand.
type helpFunc func(program string, command []string) string

func buildPrograms(t *testing.T) helpFunc {
	dir := t.TempDir()
	build := exec.Command("go", "build", "-ldflags=-s -w", "-o", dir, "./cmd/...")
	build.Dir, build.Env = repo, append(build.Environ(), "CGO_ENABLED=0")
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	return func(program string, command []string) string {
		path := filepath.Join(dir, strings.ReplaceAll(program, " ", "-"))
		out, err := exec.Command(path, slices.Concat(command, []string{"--help"})...).CombinedOutput()
		if err != nil {
			t.Fatalf("%s %v --help: %v: %s", program, command, err, out)
		}
		return string(out)
	}
}

// unknownWord returns the first subcommand or flag that the help does not list, or "".
func unknownWord(help helpFunc, program string, words []string) string {
	text := help(program, nil)
	for i, word := range words {
		_, commands, found := strings.Cut(text, "\nAvailable Commands:")
		if !found || flag.MatchString(word) {
			break
		}
		if !strings.Contains(commands, "\n  "+word+" ") {
			return word
		}
		text = help(program, words[:i+1])
	}
	_, flags, _ := strings.Cut(text, "\nFlags:")
	for _, word := range words {
		name := flag.FindString(word)
		if name != "" && !regexp.MustCompile(`(?m)^ +(-\w, )?`+name+`[ ,]`).MatchString(flags) {
			return name
		}
	}
	return ""
}
