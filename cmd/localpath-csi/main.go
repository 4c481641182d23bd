// Command localpath-csi is the CSI driver, and the commands that administer it on a node.
package main

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"
	"k8s.io/klog/v2"
)

var version = "dev" // set by the build

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, os.Interrupt)
	err := rootCommand().ExecuteContext(ctx)
	stop()
	klog.Flush()
	if err != nil {
		fmt.Fprintln(os.Stderr, "localpath-csi:", err)
		os.Exit(1)
	}
}

func rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:               "localpath-csi",
		Short:             "A Kubernetes CSI driver for volumes on a node's own disk",
		Version:           version,
		SilenceUsage:      true,
		SilenceErrors:     true,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
	}
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w: see `%s --help`", err, cmd.CommandPath())
	})
	logFlags := flag.NewFlagSet("klog", flag.ContinueOnError)
	klog.InitFlags(logFlags)
	root.PersistentFlags().AddGoFlag(logFlags.Lookup("v"))
	root.AddCommand(nodeCommand(), controllerCommand(), disksCommand(), sharedCommand(), volumesCommand(),
		offersCommand(), acceptDiskCommand())
	root.AddCommand(repairCommands()...)
	root.AddCommand(copyInCommands()...)
	root.AddCommand(exportCommand(), importCommand(), pointsCommand(), taskCommand(), shareMountsCommand())
	return root
}
