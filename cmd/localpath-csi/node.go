package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"google.golang.org/grpc"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/backend/builtin"
	"github.com/localpath-csi/localpath-csi/pkg/config"
	"github.com/localpath-csi/localpath-csi/pkg/controller/resize"
	"github.com/localpath-csi/localpath-csi/pkg/csi"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/metrics"
	"github.com/localpath-csi/localpath-csi/pkg/node/admin"
	"github.com/localpath-csi/localpath-csi/pkg/node/clone"
	"github.com/localpath-csi/localpath-csi/pkg/node/move"
	"github.com/localpath-csi/localpath-csi/pkg/node/oldmounts"
	"github.com/localpath-csi/localpath-csi/pkg/node/provision"
	"github.com/localpath-csi/localpath-csi/pkg/node/records"
	"github.com/localpath-csi/localpath-csi/pkg/node/snapshot"
)

const maxNodeIDBytes = 256 // CSI's limit

type nodeFlags struct {
	serveFlags
	diskFlags
	name, stateDir, hostRoot string
	transferEndpoint         string
	keepFree                 *int64
	snapshots                bool
}

func nodeCommand() *cobra.Command {
	var f nodeFlags
	cmd := &cobra.Command{
		Use:   "node",
		Short: "Serve CSI for this node's disks",
		Example: "  localpath-csi node --endpoint unix:///run/localpath/csi.sock --node-id mynode --data-dir " +
			"/srv/volumes",
		Args:    cobra.NoArgs,
		Version: version,
		RunE:    func(cmd *cobra.Command, _ []string) error { return f.run(cmd.Context()) },
	}
	f.serveFlags.add(cmd)
	f.diskFlags.add(cmd)
	flags := cmd.Flags()
	flags.StringVar(&f.name, "node-id", "", "this node's name (required)")
	flags.StringVar(&f.stateDir, "state-dir",
		"", "where the node remembers its disks; it must outlive a reboot (default: the socket's folder)")
	flags.Func("keep-free-percent", "the `share` of each disk that hard volumes may not reserve (default: "+
		"16 on the system's filesystem, else 10)", f.setKeepFree)
	flags.StringVar(&f.hostRoot, "host-root", "/", "where this process sees the host's /")
	flags.StringVar(&f.transferEndpoint, "transfer-endpoint",
		"", "where other nodes of the cluster fetch volumes, such as :9810 (default: nowhere)")
	flags.BoolVar(&f.snapshots, "snapshots", false,
		"hand this node's VolumeSnapshotContents to the csi-snapshotter whose NODE_NAME is $POD_NAME")
	return cmd
}

func (f *nodeFlags) setKeepFree(text string) error {
	percent, err := strconv.ParseInt(strings.TrimSuffix(text, "%"), 10, 64)
	if err != nil || percent < 0 || percent > 99 {
		return errors.New("use a whole number from 0 to 99")
	}
	f.keepFree = &percent
	return nil
}

func (f *nodeFlags) run(ctx context.Context) error {
	socket, err := f.socket()
	if err != nil {
		return err
	}
	options, err := f.engineOptions(socket)
	if err != nil {
		return err
	}
	client := clusterIfAny()
	cluster := records.Cluster{Client: client, Node: f.name}
	if pod, namespace := os.Getenv("POD_NAME"), os.Getenv("NAMESPACE"); client != nil && pod != "" && namespace != "" {
		cluster.Guard = records.NewGuard(cluster, namespace, pod)
	}
	if client != nil {
		options.NodeRunning, options.Cluster = records.Running(client), cluster
	}
	link, err := f.transfersIfAny(client)
	if err != nil {
		return err
	}
	if link != nil {
		options.Peers = clone.Fetcher{Directory: link.directory, Endpoint: link.endpoint, Node: f.name}
	}
	var follow follower
	if options.Config, follow, err = f.load(ctx, client); err != nil {
		return err
	}
	// The engine's locks come first, so that a second driver never takes the socket of a running one.
	e, err := engine.Open(options)
	if err != nil {
		return errors.Join(options.Unfit, err)
	}
	defer e.Close()
	adminListener, err := admin.Listen(options.StateDir)
	if err != nil {
		return err
	}
	services := []service{httpService(adminListener, admin.Handler(e)), background(func(ctx context.Context) {
		follow(ctx, e.Configure)
	})}
	if client != nil {
		keeper, warner := records.NewKeeper(cluster, e), records.NewWarner(client, f.name, options.StateDir, e)
		warner.Orphans = keeper.Orphans
		services = append(services, background(keeper.Run), background(warner.Run))
		if cluster.Guard != nil {
			services = append(services, background(func(ctx context.Context) { cluster.Guard.Run(ctx, e, keeper) }))
		}
		services = append(services, background(oldmounts.Sweeper{
			Client: client, Engine: e, Node: f.name, HostRoot: filepath.Clean(f.hostRoot),
		}.Run))
		services = append(services, background(func(ctx context.Context) { cluster.ClearAbandoned(ctx, e) }))
		services = append(services, background(func(ctx context.Context) { cluster.WarnWaitingClaims(ctx, e) }))
	}
	if client != nil && f.snapshots {
		services = append(services,
			background(snapshot.Router{Client: client, Engine: e, Node: f.name, Sidecar: os.Getenv("POD_NAME")}.Run))
	}
	if link != nil {
		clone.Serve(link.endpoint, client, e)
		moves := move.Serve(link.endpoint, client, e,
			move.Plugin{Node: f.name, Namespace: link.directory.Namespace, Pod: link.pod})
		services = append(services, link.serve, background(link.publish), background(moves))
	}
	measured := metrics.ForNode(f.name, e)
	pages := map[string]http.Handler{
		"/metrics": metricsPage(measured, client), resize.Path: resize.Handler(resize.Reserver(client, e)),
	}
	newServer := func(options ...grpc.ServerOption) *grpc.Server {
		return csi.NewNodeServer(e, f.name, version, slices.Insert(options, 0, measured.CountCalls())...)
	}
	if client != nil {
		services = append(services, provisionerServices(provision.NewGate(client, e, f.name), socket, newServer)...)
	}
	klog.InfoS("Serving", "version", version, "node", f.name, "endpoint", f.endpoint)
	return f.serve(ctx, socket, newServer(), pages, services...)
}

// clusterIfAny gives nil outside Kubernetes. Serving volumes needs no API server.
func clusterIfAny() *kube.Client {
	client, err := kube.InCluster()
	if err != nil && !errors.Is(err, rest.ErrNotInCluster) {
		klog.ErrorS(err, "Cannot use the pod's service account, so no events will be raised")
	}
	return client
}

func (f *nodeFlags) engineOptions(socket string) (options engine.Options, err error) {
	if f.name == "" || len(f.name) > maxNodeIDBytes {
		return options, errors.New("give the node's name, of at most 256 bytes, with --node-id")
	}
	memoryDisks, err := config.CleanPaths(f.memoryDisks)
	if err != nil {
		return options, fmt.Errorf("--memory-disk: %w", err)
	}
	stateDirIsDefault := f.stateDir == ""
	if stateDirIsDefault {
		f.stateDir = filepath.Dir(socket)
	}
	if f.stateDir, err = filepath.Abs(f.stateDir); err != nil {
		return options, err
	}
	return engine.Options{
		Node: f.name, HostRoot: f.hostRoot, StateDir: f.stateDir, StateDirIsDefault: stateDirIsDefault,
		MemoryDisks: memoryDisks, Unfit: linux.CheckKernel(), Command: f.command, KeepFreePercent: f.keepFree,
		Backends: builtin.All(),
	}, nil
}

var shellSafe = regexp.MustCompile(`^[\w./=-]+$`)

// command is a line that a user can paste to run a subcommand against this driver.
func (f *nodeFlags) command(args ...string) string {
	words := slices.Concat([]string{"localpath-csi"}, args)
	if f.stateDir != defaultStateDir {
		words = append(words, "--state-dir", f.stateDir)
	}
	if pod, namespace := os.Getenv("POD_NAME"), os.Getenv("NAMESPACE"); pod != "" && namespace != "" {
		words = slices.Concat([]string{"kubectl", "-n", namespace, "exec", pod, "-c", "driver", "--"}, words)
	}
	for i, word := range words {
		if !shellSafe.MatchString(word) {
			words[i] = "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
		}
	}
	return strings.Join(words, " ")
}
