// Package server is what the node and the controller share as programs: sockets, /healthz, metrics and a clean stop.
package server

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

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"k8s.io/klog/v2"
)

const (
	// StopTimeout is what running CSI calls get after SIGTERM, which is within a pod's default grace period.
	StopTimeout     = 20 * time.Second
	maxSocketBytes  = 107
	maxRequestBytes = 64 << 10
)

// Options are those of both programs.
type Options struct {
	Version      string
	Endpoint     string // the CSI socket, as unix://PATH
	HTTPEndpoint string // empty for none
}

// Group is what a program runs. Each member runs until its context ends, and one that fails stops the others.
type Group struct{ members []func(context.Context) error }

// Add adds a member.
func (g *Group) Add(run func(context.Context) error) { g.members = append(g.members, run) }

// Go adds a member that cannot fail.
func (g *Group) Go(run func(context.Context)) {
	g.Add(func(ctx context.Context) error { run(ctx); return nil })
}

// Socket is the path in Endpoint.
func (o Options) Socket() (string, error) {
	socket, isUnix := strings.CutPrefix(o.Endpoint, "unix:")
	socket = strings.TrimPrefix(socket, "//")
	if !isUnix || socket == "" || len(socket) > maxSocketBytes {
		return "", fmt.Errorf("--endpoint is %q: use unix://PATH, with a path of at most %d bytes", o.Endpoint,
			maxSocketBytes)
	}
	return socket, nil
}

// Run runs the members, a CSI server and an HTTP server, to which it adds /healthz.
func (g *Group) Run(ctx context.Context, o Options, csi *grpc.Server, web *http.Server) error {
	socket, err := o.Socket()
	if err != nil {
		return err
	}
	if o.HTTPEndpoint != "" {
		listener, err := new(net.ListenConfig).Listen(ctx, "tcp", o.HTTPEndpoint)
		if err != nil {
			return fmt.Errorf("--http-endpoint: %w", err)
		}
		g.Add(func(ctx context.Context) error { return serveHTTP(ctx, listener, web) })
	}
	listener, err := ListenUnix(ctx, socket)
	if err != nil {
		return err
	}
	g.Add(func(ctx context.Context) error { return Serve(ctx, listener, csi, StopTimeout) })
	running, ctx := errgroup.WithContext(ctx)
	for _, run := range g.members {
		running.Go(func() error { return run(ctx) })
	}
	defer klog.InfoS("Stopped")
	return running.Wait()
}

func serveHTTP(ctx context.Context, listener net.Listener, web *http.Server) error {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprintln(w, "ok") })
	mux.Handle("/", web.Handler)
	web.Handler = http.MaxBytesHandler(mux, maxRequestBytes)
	web.ReadTimeout, web.IdleTimeout = 10*time.Second, 2*time.Minute
	web.Protocols = new(http.Protocols)
	web.Protocols.SetHTTP1(true)
	web.Protocols.SetUnencryptedHTTP2(true) // for gRPC
	context.AfterFunc(ctx, func() { _ = web.Close() })
	if err := web.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

// ListenUnix replaces a socket that a dead process left, and nothing else.
func ListenUnix(ctx context.Context, socket string) (net.Listener, error) {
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

// Serve serves gRPC until ctx ends, and then gives running calls so long to end.
func Serve(ctx context.Context, listener net.Listener, server *grpc.Server, grace time.Duration) error {
	context.AfterFunc(ctx, func() {
		defer time.AfterFunc(grace, server.Stop).Stop()
		server.GracefulStop()
	})
	if err := server.Serve(listener); !errors.Is(err, grpc.ErrServerStopped) {
		return err
	}
	return nil
}
