package main

import (
	"errors"
	"os"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/localpath-csi/localpath-csi/pkg/controller"
	"github.com/localpath-csi/localpath-csi/pkg/node"
	"github.com/localpath-csi/localpath-csi/pkg/server"
)

func addServerFlags(cmd *cobra.Command, o *server.Options) {
	cmd.Args, cmd.Version, o.Version = cobra.NoArgs, version, version
	cmd.Flags().StringVar(&o.Endpoint, "endpoint", "", "the CSI socket, as unix://PATH (required)")
	cmd.Flags().StringVar(&o.HTTPEndpoint, "http-endpoint", "",
		"where to serve /healthz and /metrics, such as :9809 (default: nowhere)")
}

func nodeCommand() *cobra.Command {
	o := node.Options{Pod: os.Getenv("POD_NAME"), Namespace: os.Getenv("NAMESPACE")}
	cmd := &cobra.Command{
		Use:   "node",
		Short: "Serve CSI for this node's disks",
		Example: "  localpath-csi node --endpoint unix:///run/localpath/csi.sock --node-id mynode --data-dir " +
			"/srv/volumes",
		RunE: func(cmd *cobra.Command, _ []string) error { return node.Run(cmd.Context(), o) },
	}
	addServerFlags(cmd, &o.Options)
	flags := cmd.Flags()
	flags.StringVar(&o.Name, "node-id", "", "this node's name (required)")
	flags.StringVar(&o.StateDir, "state-dir",
		"", "where the node remembers its disks; it must outlive a reboot (default: the socket's folder)")
	flags.Func("keep-free-percent", "the `share` of each disk that hard volumes may not reserve (default: "+
		"16 on the system's filesystem, else 10)", func(text string) error {
		percent, err := strconv.ParseInt(strings.TrimSuffix(text, "%"), 10, 64)
		if err != nil || percent < 0 || percent > 99 {
			return errors.New("use a whole number from 0 to 99")
		}
		o.KeepFreePercent = &percent
		return nil
	})
	flags.StringVar(&o.HostRoot, "host-root", "/", "where this process sees the host's /")
	flags.StringVar(&o.TransferEndpoint, "transfer-endpoint",
		"", "where other nodes of the cluster fetch volumes, such as :9810 (default: nowhere)")
	flags.BoolVar(&o.Snapshots, "snapshots", false,
		"hand this node's VolumeSnapshotContents to the csi-snapshotter whose NODE_NAME is $POD_NAME")
	flags.StringArrayVar(&o.DataDirs, "data-dir", []string{"/var/lib/localpath"},
		"a folder of the host to keep volumes in; repeat it for several disks")
	flags.StringArrayVar(&o.MemoryDisks, "memory-disk",
		nil, "a disk that lies in memory on purpose, and is empty after each boot; repeat it for several")
	flags.StringVar(&o.ConfigJSON, "config-json", "", "the `text` of a config.json, in place of --data-dir")
	flags.StringVar(&o.ConfigFile, "config",
		"", "local-path's config.json, in place of --data-dir and --config-map; it is reloaded when it changes")
	flags.StringVar(&o.ConfigMap, "config-map", "",
		"a ConfigMap in the pod's namespace whose config.json, while it exists, replaces --data-dir and --config-json")
	cmd.MarkFlagsMutuallyExclusive("data-dir", "config-json", "config")
	return cmd
}

func controllerCommand() *cobra.Command {
	var o controller.Options
	cmd := &cobra.Command{
		Use:   "controller",
		Short: "Serve csi-resizer and run the jobs that need the whole cluster in view",
		RunE:  func(cmd *cobra.Command, _ []string) error { return controller.Run(cmd.Context(), o) },
	}
	addServerFlags(cmd, &o.Options)
	cmd.Flags().StringVar(&o.Namespace, "namespace", os.Getenv("NAMESPACE"),
		"the namespace of the node plugins (default: $NAMESPACE)")
	cmd.Flags().BoolVar(&o.Snapshots, "snapshots", false,
		"see that there is a VolumeSnapshotClass, and that deleted VolumeSnapshots go")
	return cmd
}

func shareMountsCommand() *cobra.Command {
	var proc string
	cmd := &cobra.Command{
		Use:   "share-mounts",
		Short: "Make the node's mounts shared, unless its / is; the node plugin's init container runs this",
		Args:  cobra.NoArgs,
		RunE:  func(*cobra.Command, []string) error { return node.ShareMounts(proc) },
	}
	cmd.Flags().StringVar(&proc, "host-proc", "", "where this container sees the node's /proc (required)")
	return cmd
}
