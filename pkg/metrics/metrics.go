// Package metrics shows the driver's calls, disks and volumes to Prometheus.
package metrics

import (
	"context"
	"net/http"
	"path"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"
)

// Scrapes of a hung disk must not pile up.
const maxScrapes = 4

// Metrics are those of one process.
type Metrics struct {
	registry *prometheus.Registry // what anyone may read
	// Beside that a page has the series that name claims, or else the one that says that it lacks them.
	volumes, hidden *prometheus.Registry

	calls   *prometheus.CounterVec
	latency *prometheus.HistogramVec
}

// New makes the metrics of a process that serves CSI.
func New() *Metrics { return newMetrics(nil) }

// ForNode makes those of a node plugin. It reads the inventory at each scrape.
func ForNode(name string, inventory Inventory) *Metrics {
	node := prometheus.Labels{"node": labelValue(name)}
	m := newMetrics(node)
	prometheus.WrapRegistererWith(node, m.registry).MustRegister(diskCollector{inventory})
	prometheus.WrapRegistererWith(node, m.volumes).MustRegister(volumeCollector{inventory})
	m.hidden.MustRegister(prometheus.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "localpath_claims_hidden", Help: "1 if this scraper may not see the series of volumes.",
		ConstLabels: node,
	}, func() float64 { return 1 }))
	return m
}

func newMetrics(labels prometheus.Labels) *Metrics {
	m := &Metrics{
		registry: prometheus.NewRegistry(), volumes: prometheus.NewRegistry(), hidden: prometheus.NewRegistry(),
		calls: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "localpath_calls_total", Help: "CSI calls answered, by method and gRPC code.", ConstLabels: labels,
		}, []string{"method", "code"}),
		latency: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "localpath_call_duration_seconds", Help: "How long CSI calls took.", ConstLabels: labels,
			Buckets: []float64{0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60},
		}, []string{"method"}),
	}
	m.registry.MustRegister(m.calls, m.latency, collectors.NewGoCollector(),
		collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	return m
}

// Handler serves all the metrics.
func (m *Metrics) Handler() http.Handler { return m.page(m.volumes) }

// HandlerFor serves the series that name claims only to the requests that trusted accepts, and the rest to all.
func (m *Metrics) HandlerFor(trusted func(*http.Request) bool) http.Handler {
	all, public := m.page(m.volumes), m.page(m.hidden)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if trusted(r) {
			all.ServeHTTP(w, r)
		} else {
			public.ServeHTTP(w, r)
		}
	})
}

func (m *Metrics) page(more *prometheus.Registry) http.Handler {
	options := promhttp.HandlerOpts{MaxRequestsInFlight: maxScrapes}
	return promhttp.HandlerFor(prometheus.Gatherers{m.registry, more}, options)
}

// CountCalls measures a server's calls. It sees their final codes if it is the first interceptor.
func (m *Metrics) CountCalls() grpc.ServerOption {
	return grpc.ChainUnaryInterceptor(
		func(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
			method, start := path.Base(info.FullMethod), time.Now()
			response, err := handler(ctx, request)
			m.latency.WithLabelValues(method).Observe(time.Since(start).Seconds())
			m.calls.WithLabelValues(method, status.Code(err).String()).Inc()
			return response, err
		})
}
