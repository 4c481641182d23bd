// Package plugin is the commands of `kubectl localpath`. They parse flags, ask for confirmation and print. The work is
// in the packages below this one, which print nothing.
//
// A new command is a file here, named for it, with a method of app that rootCommand adds. One that changes things gets
// a plan from its package, prints that with note, applies it through carryOut, and reports with print: see rebind.go.
package plugin

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"path/filepath"
	"runtime/debug"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	_ "k8s.io/client-go/plugin/pkg/client/auth/oidc" // as in kubectl
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/history"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/nodeexec"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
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
		a.rebindCommand(), a.exportCommand(), a.importCommand(), a.moveCommand(), a.recoverCommand(), a.forgetCommand(),
		a.backupCommand(), a.backupsCommand(), a.restoreCommand(), a.verifyCommand(), a.snapshotCommand(),
		a.snapshotsCommand(), a.revertCommand(), a.failoverCommand())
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

// app is what all commands share: streams, flags and, inside run, the cluster.
type app struct {
	in          io.Reader
	out, errOut io.Writer

	kubeconfig    clientcmd.ClientConfig
	allNamespaces bool
	output        format
	dryRun, yes   bool

	kube      kubernetes.Interface
	cluster   inventory.Cluster // with --node and --node-timeout
	nodes     *nodeexec.Client
	history   history.Client
	namespace string // from -n or the context, whatever -A says
}

// addKubeFlags takes kubectl's connection flags. Help shows only the usual ones.
func (a *app) addKubeFlags(root *cobra.Command) {
	flags := root.PersistentFlags()
	rules, overrides := clientcmd.NewDefaultClientConfigLoadingRules(), &clientcmd.ConfigOverrides{}
	clientcmd.BindOverrideFlags(overrides, flags, clientcmd.RecommendedConfigOverrideFlags(""))
	flags.VisitAll(func(flag *pflag.Flag) {
		flag.Hidden = flag.Name != clientcmd.FlagContext && flag.Name != clientcmd.FlagNamespace
	})
	flags.StringVar(&rules.ExplicitPath, clientcmd.RecommendedConfigPathFlag, "", "Path to the kubeconfig file")
	a.kubeconfig = clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, overrides)
	completeFlag(root, clientcmd.FlagContext, a.completeContexts)
	completeFlag(root, clientcmd.FlagNamespace, a.complete(a.namespaceNames))
}

// addAllNamespaces gives a command -A, which scope reads.
func (a *app) addAllNamespaces(cmd *cobra.Command) {
	cmd.Flags().BoolVarP(&a.allNamespaces, "all-namespaces", "A", false, "Take in every namespace")
}

// scope is the namespace to list.
func (a *app) scope() string {
	if a.allNamespaces {
		return metav1.NamespaceAll
	}
	return a.namespace
}

// run makes a command's RunE, inside which the clients and the namespace are set.
func (a *app) run(work func(ctx context.Context, args []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		if err := a.connect(); err != nil {
			return err
		}
		return work(cmd.Context(), args)
	}
}

func (a *app) connect() error {
	config, err := a.kubeconfig.ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		return errors.New("no cluster is configured: set KUBECONFIG, or pass --kubeconfig")
	}
	if err != nil {
		return err
	}
	if a.namespace, _, err = a.kubeconfig.Namespace(); err != nil {
		return err
	}
	config.QPS = -1 // the server has its own fair queueing
	config.UserAgent = "kubectl-localpath/" + builtVersion()
	config.WarningHandler = rest.NoWarnings{}
	config.AcceptContentTypes = runtime.ContentTypeProtobuf + "," + runtime.ContentTypeJSON
	if a.kube, err = kubernetes.NewForConfig(config); err != nil {
		return err
	}
	a.nodes = nodeexec.New(config, a.kube)
	a.cluster.Kube, a.cluster.Nodes = a.kube, a.nodes
	a.cluster.API, err = kube.New(*config)
	a.history = history.Client{Cluster: a.cluster, Streamer: a.nodes}
	return err
}

// bareName drops a kind that kubectl would take before a name, as in pvc/data.
func bareName(arg string, kinds ...string) string {
	for _, kind := range kinds {
		if name, found := strings.CutPrefix(arg, kind+"/"); found {
			return name
		}
	}
	return arg
}

func claimName(arg string) string {
	return bareName(arg, "pvc", "persistentvolumeclaim", "persistentvolumeclaims")
}

// namedClaim is the claim that an argument names, in the namespace.
func (a *app) namedClaim(arg string) volume.Claim {
	return volume.Claim{Namespace: a.namespace, Name: claimName(arg)}
}

func pvName(arg string) string { return bareName(arg, "pv", "persistentvolume", "persistentvolumes") }
