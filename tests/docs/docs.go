// Package docs reads the project's Markdown pages, for the tests that keep them true.
//
// The language of a fenced block says what becomes of it:
//
//	console  TestDocs in tests/e2e runs each line that begins with "$ ", and compares the lines below it
//	yaml     with a first line "# NAME.yaml", is that file for the commands that follow
//	sh       is not run: it installs, runs on a node, changes the whole cluster, or has words to fill in
//	text     is a sample of output, and is not compared
//
// The tests here need no cluster. They check the links, and each command and flag of our programs.
package docs

import (
	"os"
	"path/filepath"
	"strings"
)

// Page is one Markdown file.
type Page struct {
	Path   string
	Prose  string // all that is outside the fenced blocks
	Blocks []Block
}

// Block is a fenced block, without its fences and their indentation.
type Block struct {
	Language string
	Line     int // of the opening fence
	Lines    []string
}

// Read reads the pages at the repository's root and in docs.
func Read(repo string) ([]Page, error) {
	var pages []Page
	for _, pattern := range []string{"*.md", "docs/*.md"} {
		paths, err := filepath.Glob(filepath.Join(repo, pattern))
		if err != nil {
			return nil, err
		}
		for _, path := range paths {
			text, err := os.ReadFile(path)
			if err != nil {
				return nil, err
			}
			pages = append(pages, parse(path, string(text)))
		}
	}
	return pages, nil
}

func parse(path, text string) Page {
	page := Page{Path: path}
	var prose []string
	var open *Block
	var indent string
	for i, line := range strings.Split(text, "\n") {
		before, language, found := strings.Cut(line, "```")
		isFence := found && strings.TrimSpace(before) == ""
		switch {
		case isFence && open == nil:
			open, indent = &Block{Language: language, Line: i + 1}, before
		case isFence:
			page.Blocks, open = append(page.Blocks, *open), nil
		case open != nil:
			open.Lines = append(open.Lines, strings.TrimPrefix(line, indent))
		default:
			prose = append(prose, line)
		}
	}
	page.Prose = strings.Join(prose, "\n")
	return page
}
