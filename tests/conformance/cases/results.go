package main

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// The states of a case in Ginkgo's reports. Any other is a failure.
const (
	passed      = "passed"
	skipped     = "skipped"
	interrupted = "interrupted"
	notRun      = ""
)

var classes = []string{"soft", "quota", "image", "shared"}

type testCase struct {
	class, name string
	row         *row
	results     []result // oldest first
}

// A result is the part of Ginkgo's SpecReport that is used here.
type result struct {
	ContainerHierarchyTexts []string
	LeafNodeText            string
	State                   string
	Failure                 struct{ Message string }
}

func (r result) name() string {
	texts := append(slices.Clone(r.ContainerHierarchyTexts), r.LeafNodeText)
	return strings.Join(slices.DeleteFunc(texts, func(text string) bool { return text == "" }), " ")
}

var timeoutMessage = regexp.MustCompile(`(?i)timed out|timeout|deadline exceeded|not all in phase \w+ within`)

func (r result) timedOut() bool { return timeoutMessage.MatchString(r.Failure.Message) }

func (c *testCase) last() result {
	if len(c.results) == 0 {
		return result{State: notRun}
	}
	return c.results[len(c.results)-1]
}

// readCases returns the cases that the rows cover, from the lists CLASS.cases.json, with their results so far.
func readCases(folder string, rows []*row) ([]*testCase, error) {
	var cases []*testCase
	for _, class := range classes {
		listed, err := readReports(folder, class+".cases.json")
		if err != nil {
			return nil, err
		}
		ran, err := readReports(folder, "*."+class+".*.json")
		if err != nil {
			return nil, err
		}
		results := map[string][]result{}
		for _, r := range ran {
			// A skip with no reason is Ginkgo's: the case was out of focus, or the run was cut short.
			if r.State != interrupted && (r.State != skipped || r.Failure.Message != "") {
				results[r.name()] = append(results[r.name()], r)
			}
		}
		for _, r := range slices.DeleteFunc(listed, func(r result) bool { return r.State == skipped }) {
			name := r.name()
			if i := slices.IndexFunc(rows, func(row *row) bool { return row.matches(class, name) }); i >= 0 {
				cases = append(cases, &testCase{class: class, name: name, row: rows[i], results: results[name]})
			}
		}
	}
	// Else a renamed case would drop out of the quick subset, or a skip outlive its case, with no sign.
	for i, r := range rows {
		if !slices.ContainsFunc(cases, func(c *testCase) bool { return c.row == r }) {
			return nil, fmt.Errorf("row %d (%s) matches no case that is listed in %s", i+1, &r.Match, folder)
		}
	}
	return cases, nil
}

func readReports(folder, pattern string) ([]result, error) {
	var all []result
	err := readFiles(folder, pattern, func(text []byte) error {
		var suites []struct{ SpecReports []result }
		err := json.Unmarshal(text, &suites)
		for _, suite := range suites {
			all = append(all, suite.SpecReports...)
		}
		return err
	})
	return slices.DeleteFunc(all, func(r result) bool { return r.LeafNodeText == "" }), err
}

// readFiles goes through the files in the order of their names, which for reports is that of their times.
func readFiles(folder, pattern string, read func([]byte) error) error {
	files, err := filepath.Glob(filepath.Join(folder, pattern))
	if err != nil {
		return err
	}
	for _, file := range files {
		text, err := os.ReadFile(file)
		if err != nil {
			return err
		}
		if err := read(text); err != nil {
			return fmt.Errorf("%s: %w", file, err)
		}
	}
	return nil
}
