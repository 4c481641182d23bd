package harness

import "slices"

// Helm runs helm against the lab and returns what it printed.
func (s *Scenario) Helm(args ...string) string {
	s.t.Helper()
	s.NeedLab("it installs the driver with Helm")
	out, err := s.run("", slices.Concat([]string{s.lab.script, "run", "helm"}, args)...)
	s.Must(err)
	return out
}
