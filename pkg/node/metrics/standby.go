package metrics

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Standbys gives the series of a node's volumes that ask for a standby. They name claims, so pass it to New.
func Standbys(list func() map[volume.Claim]nodeapi.Standby) prometheus.Collector {
	return standbyCollector(list)
}

type standbyCollector func() map[volume.Claim]nodeapi.Standby

func (standbyCollector) Describe(chan<- *prometheus.Desc) {}

func (list standbyCollector) Collect(out chan<- prometheus.Metric) {
	for claim, s := range list() {
		send := func(name, help string, value float64) {
			desc := prometheus.NewDesc("localpath_standby_"+name, help, []string{"claim_namespace", "claim"}, nil)
			if m, err := prometheus.NewConstMetric(desc, prometheus.GaugeValue, value,
				claim.Namespace, claim.Name); err == nil {
				out <- m
			}
		}
		whole := !s.Instant.IsZero()
		send("max_age_seconds", "The greatest age that the copy should have.", float64(s.MaxAgeSeconds))
		send("whole", "1 if another node has a whole copy.", float64(oneIf(whole)))
		send("late", "1 if the copy is overdue.", float64(oneIf(s.Late)))
		send("pods_stopped", "1 if the pods are frozen, since the node is cut off.", float64(oneIf(s.Stopped)))
		if whole { // an age of 0 would pass for a fresh copy
			send("age_seconds", "The age of the instant that the copy holds.", s.AgeSeconds)
		}
		if s.RoundSeconds > 0 {
			send("duration_seconds", "How long the last round took.", s.RoundSeconds)
			send("paused_seconds", "How long the last round held the pods.", s.PausedSeconds)
			send("sent_bytes", "What the last round sent.", float64(s.SentBytes))
		}
	}
}
