// Command rights compares a manifest's RBAC with what an audit log of the API server shows in use.
//
//	go run ./tests/rights deploy/install-snapshots.yaml AUDIT.LOG...
//
// It counts the requests under each right, and lists those that RBAC or an admission policy refused.
// It is a report: a right may be unused only because no test takes its path.
package main

import (
	"errors"
	"fmt"
	"os"
)

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "rights:", err)
		os.Exit(1)
	}
}

func run(args []string) error {
	if len(args) < 2 {
		return errors.New("give a manifest and at least one audit log, as LAB_AUDIT=FILE has the lab write")
	}
	manifest, err := os.ReadFile(args[0])
	if err != nil {
		return err
	}
	rights, err := granted(manifest)
	if err != nil {
		return fmt.Errorf("%s: %w", args[0], err)
	}
	counts := newTally(rights)
	for _, name := range args[1:] {
		log, err := os.Open(name)
		if err != nil {
			return err
		}
		if err := errors.Join(counts.read(log), log.Close()); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
	}
	return counts.write(os.Stdout)
}
