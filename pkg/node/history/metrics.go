package history

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

type gauge struct {
	name, help string
	afterRun   bool // it has a value only once a run has ended
	value      func(*track) float64
}

var gauges = []gauge{
	{
		"last_success_timestamp_seconds", "The instant that the last good one holds, or 0.", false,
		func(t *track) float64 { return float64(max(t.last.Time.Unix(), 0)) },
	},
	{"late", "1 if one is overdue.", false, func(t *track) float64 { return oneIf(t.isLate(time.Now())) }},
	{"failing", "1 if the last try failed, or the settings have a mistake.", false, func(t *track) float64 {
		return oneIf(t.problem() != nil)
	}},
	{"duration_seconds", "How long the last run took.", true, func(t *track) float64 { return t.took.Seconds() }},
	{"paused_seconds", "How long the last run held the pods.", true, func(t *track) float64 {
		return t.paused.Seconds()
	}},
	{"added_bytes", "What the last good run added to the repository.", true, func(t *track) float64 {
		return float64(t.added)
	}},
}

func oneIf(holds bool) float64 {
	if holds {
		return 1
	}
	return 0
}

// Collector gives the series of the volumes that have runs.
func (s *Service) Collector() prometheus.Collector { return collector{s} }

type collector struct{ service *Service }

// Describe sends nothing, which a registry allows for a collector whose series come and go.
func (collector) Describe(chan<- *prometheus.Desc) {}

func (c collector) Collect(out chan<- prometheus.Metric) {
	for _, sample := range c.service.samples() {
		out <- sample
	}
}

func (s *Service) samples() (samples []prometheus.Metric) {
	s.mu.Lock()
	defer s.mu.Unlock()
	type series struct {
		keeping volume.Keeping
		name    string
	}
	seen := map[series]bool{} // one repeated series would fail the whole scrape
	for key, t := range s.tracks {
		if !t.isShown() || seen[series{key.keeping, t.record.Name}] {
			continue
		}
		seen[series{key.keeping, t.record.Name}] = true
		for _, g := range gauges {
			if g.afterRun && t.took == 0 {
				continue
			}
			desc := prometheus.NewDesc("localpath_"+string(key.keeping)+"_"+g.name, g.help,
				[]string{"claim_namespace", "claim", "persistentvolume"}, nil)
			if sample, err := prometheus.NewConstMetric(desc, prometheus.GaugeValue, g.value(t),
				t.record.Claim.Namespace, t.record.Claim.Name, t.record.Name); err == nil {
				samples = append(samples, sample)
			}
		}
	}
	return samples
}
