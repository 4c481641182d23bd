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
	registry *prometheus.Registry
	calls    *prometheus.CounterVec
	latency  *prometheus.HistogramVec
}

// New makes the metrics of a process that serves CSI.
func New() *Metrics { return newMetrics(nil) }

// ForNode makes those of a node plugin. It reads the inventory at each scrape.
func ForNode(name string, inventory Inventory) *Metrics {
	node := prometheus.Labels{"node": labelValue(name)}
	m := newMetrics(node)
	prometheus.WrapRegistererWith(node, m.registry).MustRegister(collector{inventory})
	return m
}

func newMetrics(labels prometheus.Labels) *Metrics {
	m := &Metrics{
		registry: prometheus.NewRegistry(),
		calls: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "localpath_calls_total", Help: "CSI calls answered, by method and gRPC code.", ConstLabels: labels,
		}, []string{"method", "code"}),
		latency: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "localpath_call_duration_seconds", Help: "How long CSI calls took.", ConstLabels: labels,
			Buckets: []float64{0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60},
		}, []string{"method"}),
	}
	m.registry.MustRegister(m.calls, m.latency, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	return m
}

// Handler serves the metrics.
func (m *Metrics) Handler() http.Handler {
	return promhttp.HandlerFor(m.registry, promhttp.HandlerOpts{MaxRequestsInFlight: maxScrapes})
}

// CountCalls measures a server's calls. It sees their final codes if it is the first interceptor.
func (m *Metrics) CountCalls() grpc.ServerOption {
	return grpc.ChainUnaryInterceptor(func(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		method, start := path.Base(info.FullMethod), time.Now()
		response, err := handler(ctx, request)
		m.latency.WithLabelValues(method).Observe(time.Since(start).Seconds())
		m.calls.WithLabelValues(method, status.Code(err).String()).Inc()
		return response, err
	})
}
