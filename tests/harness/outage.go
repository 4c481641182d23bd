package harness

// WithoutAPIServer kills the API server, runs meanwhile, and starts the server again, also if the test fails.
// Such a test cannot be parallel.
func (s *Scenario) WithoutAPIServer(meanwhile func()) {
	s.t.Helper()
	s.NeedLab("it stops the API server")
	_, err := s.lab.change("stop-api")
	defer func() {
		_, err := s.lab.change("start-api")
		s.Must(err)
	}()
	s.Must(err)
	meanwhile()
}
