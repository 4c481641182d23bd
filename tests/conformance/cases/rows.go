package main

import (
	"fmt"
	"os"
	"regexp"
	"slices"

	"sigs.k8s.io/yaml"
)

// A row of cases.yaml either gives cases to a lab or skips them.
type row struct {
	Classes []string      `json:"classes"`
	Match   regexp.Regexp `json:"match"`
	Lab     string        `json:"lab"`
	Skip    string        `json:"skip"`
}

func readRows(file, table string) ([]*row, error) {
	text, err := os.ReadFile(file)
	if err != nil {
		return nil, err
	}
	var tables map[string][]*row
	if err := yaml.UnmarshalStrict(text, &tables); err != nil {
		return nil, fmt.Errorf("%s: %w", file, err)
	}
	for i, r := range tables[table] {
		if (r.Lab == "") == (r.Skip == "") {
			return nil, fmt.Errorf("%s: row %d of %s needs either a lab or the reason for a skip", file, i+1, table)
		}
	}
	return tables[table], nil
}

func (r *row) matches(class, name string) bool {
	return (r.Classes == nil || slices.Contains(r.Classes, class)) &&
		(r.Match.String() == "" || r.Match.MatchString(name))
}
