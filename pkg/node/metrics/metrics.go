// Package metrics shows a node's calls, disks and volumes to Prometheus.
package metrics

import (
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"

	"github.com/localpath-csi/localpath-csi/pkg/server"
)

// Metrics are those of a node plugin.
type Metrics struct {
	// CountCalls is for each server of CSI.
	CountCalls grpc.ServerOption

	all    http.Handler
	public http.Handler // in place of the series that name claims, it has one that says that it lacks them
}

// New makes metrics that read the inventory at each scrape. ofClaims are more series that name claims.
func New(node string, inventory Inventory, ofClaims ...prometheus.Collector) *Metrics {
	labels := prometheus.Labels{"node": labelValue(node)}
	shared, countCalls := server.NewMetrics(labels)
	volumes, hidden := prometheus.NewRegistry(), prometheus.NewRegistry()
	prometheus.WrapRegistererWith(labels, shared).MustRegister(diskCollector{inventory})
	prometheus.WrapRegistererWith(labels, volumes).MustRegister(append(ofClaims, volumeCollector{inventory})...)
	hidden.MustRegister(prometheus.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "localpath_claims_hidden", Help: "1 if this scraper may not see the series of volumes.",
		ConstLabels: labels,
	}, func() float64 { return 1 }))
	return &Metrics{countCalls, server.MetricsPage(shared, volumes), server.MetricsPage(shared, hidden)}
}

// Handler serves the series that name claims only to the requests that trusted accepts, and the rest to all.
func (m *Metrics) Handler(trusted func(*http.Request) bool) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if trusted(r) {
			m.all.ServeHTTP(w, r)
		} else {
			m.public.ServeHTTP(w, r)
		}
	})
}
