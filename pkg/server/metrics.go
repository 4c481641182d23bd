package server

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

// NewMetrics gives the metrics of a process that serves CSI, and the option with which a server counts its calls.
// That sees their final codes if it is the first interceptor.
func NewMetrics(labels prometheus.Labels) (*prometheus.Registry, grpc.ServerOption) {
	calls := prometheus.NewCounterVec(prometheus.CounterOpts{
		Name: "localpath_calls_total", Help: "CSI calls answered, by method and gRPC code.", ConstLabels: labels,
	}, []string{"method", "code"})
	latency := prometheus.NewHistogramVec(prometheus.HistogramOpts{
		Name: "localpath_call_duration_seconds", Help: "How long CSI calls took.", ConstLabels: labels,
		Buckets: []float64{0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60},
	}, []string{"method"})
	registry := prometheus.NewRegistry()
	registry.MustRegister(calls, latency, collectors.NewGoCollector(),
		collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	count := func(
		ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler,
	) (any, error) {
		method, start := path.Base(info.FullMethod), time.Now()
		response, err := handler(ctx, request)
		latency.WithLabelValues(method).Observe(time.Since(start).Seconds())
		calls.WithLabelValues(method, status.Code(err).String()).Inc()
		return response, err
	}
	return registry, grpc.ChainUnaryInterceptor(count)
}

// MetricsPage serves metrics to Prometheus.
func MetricsPage(from ...prometheus.Gatherer) http.Handler {
	return promhttp.HandlerFor(prometheus.Gatherers(from), promhttp.HandlerOpts{MaxRequestsInFlight: maxScrapes})
}
