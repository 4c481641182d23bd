package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/metrics"
	"github.com/localpath-csi/localpath-csi/pkg/node/scrapers"
)

const (
	// Running calls get this long after SIGTERM, which is within a pod's default grace period.
	stopTimeout    = 20 * time.Second
	maxSocketBytes = 107
)

// serveFlags are those of every long-running subcommand.
type serveFlags struct {
	endpoint, httpEndpoint string
}

// A service runs until ctx ends, and then stops cleanly.
type service func(ctx context.Context) error

// background makes a service of work that cannot fail.
func background(work func(context.Context)) service {
	return func(ctx context.Context) error {
		work(ctx)
		return nil
	}
}

func (f *serveFlags) add(cmd *cobra.Command) {
	cmd.Flags().StringVar(&f.endpoint, "endpoint", "", "the CSI socket, as unix://PATH (required)")
	cmd.Flags().StringVar(&f.httpEndpoint, "http-endpoint", "",
		"where to serve /healthz and /metrics, such as :9809 (default: nowhere)")
}

func (f *serveFlags) socket() (string, error) {
	socket, isUnix := strings.CutPrefix(f.endpoint, "unix:")
	socket = strings.TrimPrefix(socket, "//")
	if !isUnix || socket == "" || len(socket) > maxSocketBytes {
		return "", fmt.Errorf("--endpoint is %q: use unix://PATH, with a path of at most %d bytes", f.endpoint,
			maxSocketBytes)
	}
	return socket, nil
}

// serve runs the CSI server, the pages of --http-endpoint and the other services until ctx ends or one of them fails.
func (f *serveFlags) serve(
	ctx context.Context, socket string, server *grpc.Server, pages map[string]http.Handler, services ...service,
) error {
	if f.httpEndpoint != "" {
		listener, err := new(net.ListenConfig).Listen(ctx, "tcp", f.httpEndpoint)
		if err != nil {
			return fmt.Errorf("--http-endpoint: %w", err)
		}
		mux := http.NewServeMux()
		mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprintln(w, "ok") })
		for path, page := range pages {
			mux.Handle("GET "+path, page)
		}
		services = append(services, httpService(listener, mux))
	}
	listener, err := listenUnix(ctx, socket)
	if err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	for _, run := range append(services, grpcService(listener, server)) {
		group.Go(func() error { return run(ctx) })
	}
	defer klog.InfoS("Stopped")
	return group.Wait()
}

// metricsPage hides the names of claims from tenants. Outside a cluster, where client is nil, there are none.
func metricsPage(measured *metrics.Metrics, client *kube.Client) http.Handler {
	if client == nil {
		return measured.Handler()
	}
	return measured.HandlerFor(scrapers.NewAuthorizer(client).Allows)
}

// listenUnix replaces a socket that a dead process left, and nothing else.
func listenUnix(ctx context.Context, socket string) (net.Listener, error) {
	if err := os.MkdirAll(filepath.Dir(socket), 0o750); err != nil {
		return nil, err
	}
	if found, err := os.Lstat(socket); err == nil {
		if found.Mode().Type() != fs.ModeSocket {
			return nil, fmt.Errorf("%s exists and is not a socket: use another --endpoint", socket)
		}
		if conn, err := new(net.Dialer).DialContext(ctx, "unix", socket); err == nil {
			_ = conn.Close()
			return nil, fmt.Errorf("another process serves %s: stop it, or use another --endpoint", socket)
		}
		if err := os.Remove(socket); err != nil {
			return nil, err
		}
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "unix", socket)
	if err != nil {
		return nil, err
	}
	return listener, os.Chmod(socket, 0o600)
}

func grpcService(listener net.Listener, server *grpc.Server) service {
	return func(ctx context.Context) error {
		context.AfterFunc(ctx, func() {
			defer time.AfterFunc(stopTimeout, server.Stop).Stop()
			server.GracefulStop()
		})
		if err := server.Serve(listener); !errors.Is(err, grpc.ErrServerStopped) {
			return err
		}
		return nil
	}
}

func httpService(listener net.Listener, handler http.Handler) service {
	return func(ctx context.Context) error {
		server := &http.Server{
			Handler: handler, ConnContext: scrapers.ConnContext,
			ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 2 * time.Minute,
		}
		context.AfterFunc(ctx, func() { _ = server.Close() })
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			return err
		}
		return nil
	}
}
