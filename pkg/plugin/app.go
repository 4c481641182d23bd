package plugin

import (
	"context"
	"errors"
	"io"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	_ "k8s.io/client-go/plugin/pkg/client/auth/oidc" // as in kubectl
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/nodeexec"
)

// app is what all commands share: streams, flags and, inside run, the cluster.
type app struct {
	in          io.Reader
	out, errOut io.Writer

	kubeconfig    clientcmd.ClientConfig
	allNamespaces bool
	output        format
	dryRun, yes   bool

	kube      kubernetes.Interface
	api       *kube.Client
	nodes     *nodeexec.Client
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
	a.api, err = kube.New(*config)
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
