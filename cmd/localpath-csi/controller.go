package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"slices"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/controller/autoscale"
	"github.com/localpath-csi/localpath-csi/pkg/controller/move"
	"github.com/localpath-csi/localpath-csi/pkg/controller/nodename"
	"github.com/localpath-csi/localpath-csi/pkg/controller/reschedule"
	"github.com/localpath-csi/localpath-csi/pkg/controller/resize"
	"github.com/localpath-csi/localpath-csi/pkg/csi"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
	"github.com/localpath-csi/localpath-csi/pkg/metrics"
	"github.com/localpath-csi/localpath-csi/pkg/node/snapshot"
)

// reconcilers are the controller's jobs. Each runs until its context ends.
var reconcilers = []func(context.Context, *kube.Client){
	resize.Hasten,
	nodename.SelectNodes,
}

// snapshotJobs run with --snapshots. Each waits for the snapshot CRDs.
var snapshotJobs = []func(context.Context, *kube.Client){
	snapshot.EnsureClass,
	snapshot.Release,
	snapshot.Unprotect,
}

type controllerFlags struct {
	serveFlags
	namespace string
	snapshots bool
}

func controllerCommand() *cobra.Command {
	var f controllerFlags
	cmd := &cobra.Command{
		Use:     "controller",
		Short:   "Serve csi-resizer and run the jobs that need the whole cluster in view",
		Args:    cobra.NoArgs,
		Version: version,
		RunE:    func(cmd *cobra.Command, _ []string) error { return f.run(cmd.Context()) },
	}
	f.add(cmd)
	cmd.Flags().StringVar(&f.namespace, "namespace", os.Getenv("NAMESPACE"),
		"the namespace of the node plugins (default: $NAMESPACE)")
	cmd.Flags().BoolVar(&f.snapshots, "snapshots", false,
		"see that there is a VolumeSnapshotClass, and that deleted VolumeSnapshots go")
	return cmd
}

func (f *controllerFlags) run(ctx context.Context) error {
	socket, err := f.socket()
	if err != nil {
		return err
	}
	client, err := kube.InCluster()
	if err != nil {
		return fmt.Errorf("the controller runs in a pod with a service account, as in deploy/install.yaml: %w", err)
	}
	if f.namespace == "" {
		return errors.New("give the namespace of the node plugins with --namespace")
	}
	services := []service{
		background(func(ctx context.Context) { pvswap.Run(ctx, client, f.namespace) }),
		background(func(ctx context.Context) { move.Run(ctx, client, f.namespace) }),
		background(func(ctx context.Context) { reschedule.ReleaseClaims(ctx, client, f.namespace) }),
		background(func(ctx context.Context) { reschedule.NominateNodes(ctx, client, f.namespace) }),
	}
	jobs := reconcilers
	if f.snapshots {
		jobs = slices.Concat(jobs, snapshotJobs)
	}
	for _, job := range jobs {
		services = append(services, background(func(ctx context.Context) { job(ctx, client) }))
	}
	if name, uid := os.Getenv("POD_NAME"), types.UID(os.Getenv("POD_UID")); name != "" && uid != "" {
		publisher := autoscale.Publisher{Client: client, Namespace: f.namespace, PodName: name, PodUID: uid}
		services = append(services, background(publisher.Run))
	}
	measured := metrics.New()
	server := csi.NewResizerServer(resize.Checker{Client: client, Namespace: f.namespace}.Check, version,
		measured.CountCalls())
	klog.InfoS("Serving", "version", version, "endpoint", f.endpoint)
	return f.serve(ctx, socket, server, map[string]http.Handler{"/metrics": measured.Handler()}, services...)
}
