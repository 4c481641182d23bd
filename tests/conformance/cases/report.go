package main

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"regexp"
	"slices"
	"strings"
)

// counts holds a number for each line of a table and each class.
type counts map[string]map[string]int

func (c counts) add(line, class string) {
	if c[line] == nil {
		c[line] = map[string]int{}
	}
	c[line][class]++
}

func (c counts) write(w io.Writer, title string, first ...string) {
	fmt.Fprintf(w, "\n| %s | %s |\n|---|%s\n", title, strings.Join(classes, " | "),
		strings.Repeat("--:|", len(classes)))
	rest := slices.DeleteFunc(slices.Sorted(maps.Keys(c)), func(line string) bool {
		return slices.Contains(first, line)
	})
	for _, line := range append(first, rest...) {
		fmt.Fprintf(w, "| %s |", line)
		for _, class := range classes {
			fmt.Fprintf(w, " %d |", c[line][class])
		}
		fmt.Fprintln(w)
	}
}

func report(w io.Writer, folder string, cases []*testCase, labs []string) error {
	outcomes := counts{}
	var problems []error
	for _, c := range cases {
		outcome := c.outcome()
		outcomes.add(outcome, c.class)
		switch {
		case outcome == failedLine:
			problems = append(problems, fmt.Errorf("failed for %s: %s\n  %s", c.class, c.name, brief(c.last())))
		case outcome == notRunLine && slices.Contains(labs, c.row.Lab):
			problems = append(problems, fmt.Errorf("not run for %s: %s", c.class, c.name))
		case c.last().State == passed && len(c.results) > 1:
			fmt.Fprintf(w, "Rerun for %s: %s\n  %s\n", c.class, c.name, brief(c.results[0]))
		}
	}
	outcomes.write(w, "Cases", passedLine, failedLine)
	volumes, err := countVolumes(folder, cases)
	volumes.write(w, "Volumes made")
	problems = append(problems, err)
	patterns, err := countPatterns(folder)
	patterns.write(w, "Patterns for which the suite has no cases")
	return errors.Join(append(problems, err)...)
}

const (
	passedLine = "Passed"
	failedLine = "Failed"
	notRunLine = "Not run"
)

func (c *testCase) outcome() string {
	switch last := c.last(); {
	case c.row.Skip != "":
		return "Skipped by us: " + c.row.Skip
	case last.State == notRun:
		return notRunLine
	case last.State == skipped:
		return "Skipped by the suite: " + skipReason(last.Failure.Message)
	case last.State != passed:
		return failedLine
	case len(c.results) == 1:
		return passedLine
	case slices.ContainsFunc(c.results[:len(c.results)-1], func(r result) bool { return !r.timedOut() }):
		return "Passed on a rerun, after a failure"
	}
	return "Passed on a rerun, after a timeout"
}

func brief(r result) string {
	return fmt.Sprintf("%.300s", strings.Join(strings.Fields(r.Failure.Message), " "))
}

var skipNoise = regexp.MustCompile(`"?localpath\.csi"? | -+ skipping$`)

func skipReason(message string) string { return skipNoise.ReplaceAllString(message, "") }

// countVolumes also checks that each volume had the backend that its class stands for.
func countVolumes(folder string, cases []*testCase) (counts, error) {
	type labClass struct{ lab, class string }
	tested := map[labClass]bool{}
	for _, c := range cases {
		if c.row.Lab != "" && c.last().State == passed {
			tested[labClass{c.row.Lab, c.class}] = true
		}
	}
	made := counts{}
	var problems []error
	for t := range tested {
		volumes, err := readVolumes(folder, t.lab)
		problems = append(problems, err)
		volumes = slices.DeleteFunc(volumes, func(v volume) bool { return v.class != t.class })
		if len(volumes) == 0 {
			problems = append(problems, fmt.Errorf("no volume of the class %s was seen in the lab %s", t.class, t.lab))
		}
		for _, v := range volumes {
			if v.backend != v.wantedBackend() {
				problems = append(problems,
					fmt.Errorf("%s of the class %s had the backend %q", v.name, v.class, v.backend))
			}
			if v.block {
				v.backend += ", raw"
			}
			made.add(v.backend, v.class)
		}
	}
	return made, errors.Join(problems...)
}

var leftOutPattern = regexp.MustCompile(`(?m)^Skipping registration: .*?\[Driver: \S+\] - (.*)$`)

// countPatterns counts the pairs of a test suite and a pattern that were left out while the cases were listed.
func countPatterns(folder string) (counts, error) {
	patterns := counts{}
	for _, class := range classes {
		err := readFiles(folder, class+".patterns", func(text []byte) error {
			reasons := map[string]string{} // each line comes twice
			for _, match := range leftOutPattern.FindAllStringSubmatch(string(text), -1) {
				reasons[match[0]] = match[1]
			}
			for _, reason := range reasons {
				patterns.add(skipReason(reason), class)
			}
			return nil
		})
		if err != nil {
			return nil, err
		}
	}
	return patterns, nil
}
