package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"

	"github.com/spf13/cobra"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/cluster/growth"
	"github.com/localpath-csi/localpath-csi/pkg/cluster/kube"
	"github.com/localpath-csi/localpath-csi/pkg/cluster/move/control"
	"github.com/localpath-csi/localpath-csi/pkg/cluster/pinned"
	"github.com/localpath-csi/localpath-csi/pkg/cluster/rebind"
	"github.com/localpath-csi/localpath-csi/pkg/cluster/snapshots"
	"github.com/localpath-csi/localpath-csi/pkg/driver"
	"github.com/localpath-csi/localpath-csi/pkg/metrics"
)

// reconcilers are the controller's jobs. Each runs until its context ends.
var reconcilers = []func(context.Context, *kube.Client){
	growth.Hasten,
	pinned.SelectNodes,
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
	cmd.Flags().StringVar(&f.namespace, "namespace", os.Getenv("NAMESPACE"), "the namespace of the node plugins (default: $NAMESPACE)")
	cmd.Flags().BoolVar(&f.snapshots, "snapshots", false, "let deleted VolumeSnapshots go while their disk is away")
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
		background(func(ctx context.Context) { rebind.Run(ctx, client, f.namespace) }),
		background(func(ctx context.Context) { control.Run(ctx, client, f.namespace) }),
	}
	for _, reconcile := range reconcilers {
		services = append(services, background(func(ctx context.Context) { reconcile(ctx, client) }))
	}
	if f.snapshots {
		services = append(services, background(func(ctx context.Context) { snapshots.Release(ctx, client) }))
	}
	measured := metrics.New()
	server := driver.NewResizerServer(growth.Checker{Client: client, Namespace: f.namespace}.Check, version, measured.CountCalls())
	klog.InfoS("Serving", "version", version, "endpoint", f.endpoint)
	return f.serve(ctx, socket, server, map[string]http.Handler{"/metrics": measured.Handler()}, services...)
}
