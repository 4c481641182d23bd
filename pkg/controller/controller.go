// Package controller is the program that runs once in a cluster. It serves csi-resizer, and runs the jobs that need
// the whole cluster in view. Each job is a package below this one.
package controller

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/controller/autoscale"
	"github.com/localpath-csi/localpath-csi/pkg/controller/failover"
	"github.com/localpath-csi/localpath-csi/pkg/controller/move"
	"github.com/localpath-csi/localpath-csi/pkg/controller/nodename"
	"github.com/localpath-csi/localpath-csi/pkg/controller/reschedule"
	"github.com/localpath-csi/localpath-csi/pkg/controller/resize"
	"github.com/localpath-csi/localpath-csi/pkg/controller/snapshot"
	"github.com/localpath-csi/localpath-csi/pkg/controller/upgrade"
	"github.com/localpath-csi/localpath-csi/pkg/csi"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
	"github.com/localpath-csi/localpath-csi/pkg/server"
)

// Options are the controller's flags.
type Options struct {
	server.Options
	Namespace string // of the node plugins
	Snapshots bool
}

// Run serves until ctx ends.
func Run(ctx context.Context, o Options) error {
	if _, err := o.Socket(); err != nil {
		return err
	}
	client, err := kube.InCluster()
	if err != nil {
		return fmt.Errorf("the controller runs in a pod with a service account, as in deploy/install.yaml: %w", err)
	}
	if o.Namespace == "" {
		return errors.New("give the namespace of the node plugins with --namespace")
	}
	var group server.Group
	for _, job := range []func(ctx context.Context, client *kube.Client, namespace string){
		pvswap.Run, move.Run, failover.Run, upgrade.Run, reschedule.ReleaseClaims, reschedule.NominateNodes,
	} {
		group.Go(func(ctx context.Context) { job(ctx, client, o.Namespace) })
	}
	jobs := []func(context.Context, *kube.Client){resize.WakeKubelets, nodename.SelectNodes}
	if o.Snapshots {
		jobs = append(jobs, snapshot.EnsureClass, snapshot.Release, snapshot.Unprotect)
	}
	for _, job := range jobs {
		group.Go(func(ctx context.Context) { job(ctx, client) })
	}
	if name, uid := os.Getenv("POD_NAME"), types.UID(os.Getenv("POD_UID")); name != "" && uid != "" {
		group.Go(autoscale.Publisher{Client: client, Namespace: o.Namespace, PodName: name, PodUID: uid}.Run)
	}
	registry, countCalls := server.NewMetrics(nil)
	checker := resize.Checker{Client: client, Namespace: o.Namespace}
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", server.MetricsPage(registry))
	klog.InfoS("Serving", "version", o.Version, "endpoint", o.Endpoint)
	return group.Run(ctx, o.Options, csi.NewResizerServer(checker.Check, o.Version, countCalls),
		&http.Server{Handler: mux})
}
