// Package node is the program that runs on each node. It opens the engine, serves CSI and the node's own gRPC service,
// and in a cluster runs the jobs that are the packages below this one. Serving volumes needs no API server.
package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/api/noderpc"
	"github.com/localpath-csi/localpath-csi/pkg/backend/builtin"
	"github.com/localpath-csi/localpath-csi/pkg/config"
	"github.com/localpath-csi/localpath-csi/pkg/csi"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/node/admin"
	"github.com/localpath-csi/localpath-csi/pkg/node/history"
	"github.com/localpath-csi/localpath-csi/pkg/node/metrics"
	"github.com/localpath-csi/localpath-csi/pkg/node/resize"
	"github.com/localpath-csi/localpath-csi/pkg/node/route"
	"github.com/localpath-csi/localpath-csi/pkg/node/scrapers"
	"github.com/localpath-csi/localpath-csi/pkg/node/standby"
	"github.com/localpath-csi/localpath-csi/pkg/server"
	"github.com/localpath-csi/localpath-csi/pkg/shared"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// DefaultStateDir is where the manifest mounts the state folder.
const DefaultStateDir = "/var/lib/localpath-state"

const maxNameBytes = 256 // CSI's limit

// Options are the node's flags.
type Options struct {
	server.Options
	Name, StateDir, HostRoot string
	TransferEndpoint         string
	KeepFreePercent          *int64
	Snapshots                bool
	// Pod and Namespace are the driver's own, and empty outside a pod.
	Pod, Namespace string

	DataDirs, MemoryDisks             []string
	ConfigJSON, ConfigFile, ConfigMap string
}

// Run serves until ctx ends.
func Run(ctx context.Context, o Options) error {
	socket, err := o.Socket()
	if err != nil {
		return err
	}
	options, err := o.engineOptions(socket)
	if err != nil {
		return err
	}
	client, err := kube.InCluster()
	if err != nil && !errors.Is(err, rest.ErrNotInCluster) {
		klog.ErrorS(err, "Cannot use the pod's service account, so no events will be raised")
	}
	var inCluster *cluster
	if client != nil {
		if inCluster, err = newCluster(o, client, &options); err != nil {
			return err
		}
	}
	var follow follower
	if options.Config, follow, err = o.loadConfig(ctx, client); err != nil {
		return err
	}
	// The engine's locks come first, so that a second driver never takes the socket of a running one.
	e, err := engine.Open(options)
	if err != nil {
		return errors.Join(options.Unfit, err)
	}
	defer e.Close()
	volumes, err := o.addShares(e, options, inCluster)
	if err != nil {
		return err
	}
	defer volumes.Shares.Close()
	adminListener, err := admin.Listen(o.StateDir)
	if err != nil {
		return err
	}
	var group server.Group
	group.Go(func(ctx context.Context) { follow(ctx, volumes.Configure) })

	var past *history.Service
	var ofClaims []prometheus.Collector
	if inCluster != nil {
		past, ofClaims = inCluster.history, append(ofClaims, inCluster.history.Collector())
		ofClaims = append(ofClaims, metrics.Standbys(inCluster.describeStandbys))
	}
	measured := metrics.New(o.Name, route.WithShares{Volumes: volumes}, ofClaims...)
	newCSIServer := func(options ...grpc.ServerOption) *grpc.Server {
		return csi.NewNodeServer(volumes, o.Name, o.Version, slices.Insert(options, 0, measured.CountCalls)...)
	}
	trusted := func(*http.Request) bool { return true } // without a cluster there are no claims to hide
	checkIdle := func(context.Context, volume.ID) error { return nil }
	if inCluster != nil {
		checkIdle = movestore.New(client, o.Namespace).CheckIdle
		trusted = scrapers.NewAuthorizer(client).Allows
		inCluster.addJobs(&group, volumes)
		inCluster.addProvisioner(&group, socket, newCSIServer)
	}
	var standbys *standby.Service
	var kubeletOptions []grpc.ServerOption
	if inCluster != nil && inCluster.standbys != nil {
		standbys = inCluster.standbys
		kubeletOptions = append(kubeletOptions, grpc.ChainUnaryInterceptor(inCluster.guardMounts(e)))
	}
	adminServer := admin.NewServer(volumes, checkIdle, past, standbys)
	group.Add(func(ctx context.Context) error { return server.Serve(ctx, adminListener, adminServer, 0) })
	var public noderpc.Handlers
	noderpc.ReserveGrowth.Handle(&public, resize.Reserver(client, e))
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", measured.Handler(trusted))
	mux.Handle("POST /"+noderpc.ServiceName+"/", public.NewServer(grpc.MaxRecvMsgSize(4<<10)))
	klog.InfoS("Serving", "version", o.Version, "node", o.Name, "endpoint", o.Endpoint)
	return group.Run(ctx, o.Options, newCSIServer(kubeletOptions...),
		&http.Server{Handler: mux, ConnContext: scrapers.ConnContext})
}

// addShares opens the second kind of volume beside the engine's. inCluster may be nil.
func (o *Options) addShares(e *engine.Engine, like engine.Options, inCluster *cluster) (*route.Volumes, error) {
	options := shared.Options{
		Node: e.Node(), Name: o.Name, StateDir: o.StateDir, HostRoot: cmp.Or(o.HostRoot, "/"), Config: like.Config,
		Restorer: like.Restorer, Command: like.Command,
	}
	if inCluster != nil {
		options.Cluster = inCluster.forShares(options.HostRoot)
	}
	shares, err := shared.Open(options)
	return &route.Volumes{Engine: e, Shares: shares}, err
}

// engineOptions also makes StateDir absolute.
func (o *Options) engineOptions(socket string) (options engine.Options, err error) {
	if o.Name == "" || len(o.Name) > maxNameBytes {
		return options, errors.New("give the node's name, of at most 256 bytes, with --node-id")
	}
	memoryDisks, err := config.CleanPaths(o.MemoryDisks)
	if err != nil {
		return options, fmt.Errorf("--memory-disk: %w", err)
	}
	stateDirIsDefault := o.StateDir == ""
	if o.StateDir, err = filepath.Abs(cmp.Or(o.StateDir, filepath.Dir(socket))); err != nil {
		return options, err
	}
	return engine.Options{
		Node: o.Name, HostRoot: o.HostRoot, StateDir: o.StateDir, StateDirIsDefault: stateDirIsDefault,
		MemoryDisks: memoryDisks, Unfit: linux.CheckKernel(), Command: o.command, KeepFreePercent: o.KeepFreePercent,
		Backends: builtin.All(),
	}, nil
}

var shellSafe = regexp.MustCompile(`^[\w./=-]+$`)

// command is a line that a user can paste to run a subcommand against this driver.
func (o *Options) command(args ...string) string {
	words := slices.Concat([]string{"localpath-csi"}, args)
	if o.StateDir != DefaultStateDir {
		words = append(words, "--state-dir", o.StateDir)
	}
	if o.inPod() {
		words = slices.Concat([]string{"kubectl", "-n", o.Namespace, "exec", o.Pod, "-c", "driver", "--"}, words)
	}
	for i, word := range words {
		if !shellSafe.MatchString(word) {
			words[i] = "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
		}
	}
	return strings.Join(words, " ")
}

func (o *Options) inPod() bool { return o.Pod != "" && o.Namespace != "" }
