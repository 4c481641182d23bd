// Package plugin is the commands of `kubectl localpath`.
package plugin

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"path/filepath"
	"runtime/debug"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
	"k8s.io/klog/v2"
)

var version string // from Main

// builtVersion falls back on what `go install` notes: the tag or commit of the source.
func builtVersion() string {
	if version != "" {
		return version
	}
	if info, ok := debug.ReadBuildInfo(); ok && strings.HasPrefix(info.Main.Version, "v") {
		return info.Main.Version
	}
	return "dev"
}

// Main runs the command that os.Args names, and exits if it fails.
func Main(buildVersion string) {
	version = buildVersion
	klog.SetSlogLogger(slog.New(slog.DiscardHandler)) // client-go also returns what it logs, and logs it unescaped
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, os.Interrupt)
	a := &app{in: os.Stdin, out: os.Stdout, errOut: os.Stderr}
	root := a.rootCommand()
	root.SetArgs(arguments(os.Args))
	err := root.ExecuteContext(ctx)
	interrupted := ctx.Err() != nil
	stop()
	switch {
	case err == nil:
	case interrupted:
		a.note("interrupted: run the same command again to finish")
		os.Exit(130)
	default:
		for line := range strings.SplitSeq("error: "+err.Error(), "\n") {
			a.note("%s", line)
		}
		os.Exit(1)
	}
}

// arguments lets a link to this program serve as kubectl_complete-localpath, which kubectl runs to complete a plugin.
func arguments(args []string) []string {
	if strings.HasPrefix(filepath.Base(args[0]), "kubectl_complete-") {
		return append([]string{cobra.ShellCompRequestCmd}, args[1:]...)
	}
	return args[1:]
}

func (a *app) rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:         "kubectl-localpath",
		Annotations: map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl localpath"},
		Short:       "Explain, list, move, back up and repair the volumes of localpath-csi",
		Example: `  # Why is this claim Pending?
  kubectl localpath explain data-db-0

  # Where is every volume, and how full?
  kubectl localpath volumes -A`,
		Version:       builtVersion(),
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	root.SetOut(a.out)
	root.SetErr(a.errOut)
	root.SetFlagErrorFunc(usageError)
	a.addKubeFlags(root)
	root.AddCommand(a.adoptCommand(), a.explainCommand(), a.volumesCommand(), a.disksCommand(), a.trashCommand(),
		a.rebindCommand())
	root.AddCommand(a.exportCommand(), a.importCommand(), a.moveCommand())
	root.AddCommand(a.recoverCommand(), a.forgetCommand())
	return root
}

func usageError(cmd *cobra.Command, err error) error {
	return fmt.Errorf("%w: see `%s --help`", err, cmd.CommandPath())
}

// takes checks a command's count of arguments, and names them when it is wrong. A negative most is no limit.
func takes(least, most int, what string) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		if len(args) < least || most >= 0 && len(args) > most {
			return usageError(cmd, fmt.Errorf("%s takes %s", cmd.Name(), what))
		}
		return nil
	}
}
