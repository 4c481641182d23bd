// Command cases chooses and counts the cases of Kubernetes' storage suite, for tests/conformance/run.
//
//	cases FLAGS pending unpassed|timed-out LAB CLASS
//	cases FLAGS report [LAB...]
//
// The first prints a regexp for the cases that are still to run, or nothing. The second prints the counts. It fails
// if a case has failed, a volume had the wrong backend, or a case of one of the labs has not run.
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"regexp"
	"strings"
)

func main() {
	rowsFile := flag.String("rows", "", "the path of cases.yaml")
	table := flag.String("table", "full", "which of its tables to use")
	folder := flag.String("results", "", "the folder with the suite's reports")
	flag.Parse()
	if err := run(*rowsFile, *table, *folder, flag.Args()); err != nil {
		fmt.Fprintln(os.Stderr, "conformance:", err)
		os.Exit(1)
	}
}

func run(rowsFile, table, folder string, args []string) error {
	rows, err := readRows(rowsFile, table)
	if err != nil {
		return err
	}
	cases, err := readCases(folder, rows)
	if err != nil {
		return err
	}
	switch {
	case len(args) == 4 && args[0] == "pending":
		_, err := fmt.Print(pending(cases, args[1] == "timed-out", args[2], args[3]))
		return err
	case len(args) > 0 && args[0] == "report":
		return report(os.Stdout, folder, cases, args[1:])
	}
	return errors.New("give 'pending' or 'report', as tests/conformance/run does")
}

func pending(cases []*testCase, onlyTimedOut bool, lab, class string) string {
	var names []string
	for _, c := range cases {
		last := c.last()
		if c.row.Lab != lab || c.class != class || last.State == passed || last.State == skipped {
			continue
		}
		if !onlyTimedOut || last.timedOut() {
			names = append(names, regexp.QuoteMeta(c.name)+"$")
		}
	}
	return strings.Join(names, "|")
}
