package plugin

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

// addNodeTimeout is for a command that asks nodes.
func (a *app) addNodeTimeout(cmd *cobra.Command) {
	cmd.Flags().DurationVar(&a.cluster.Timeout, "node-timeout", 5*time.Second,
		"How long a node may take to answer before it counts as unreachable")
	cmd.PreRunE = func(cmd *cobra.Command, _ []string) error {
		if a.cluster.Timeout <= 0 {
			return usageError(cmd, fmt.Errorf("--node-timeout is %v, and must be above zero", a.cluster.Timeout))
		}
		return nil
	}
}

// addNodeFlags adds --node as well.
func (a *app) addNodeFlags(cmd *cobra.Command) {
	a.addNodeTimeout(cmd)
	cmd.Flags().StringVar(&a.cluster.Node, "node", "", "Look at this node only")
	completeFlag(cmd, "node", a.complete(a.nodeNames))
}

var accessModes = []string{
	string(corev1.ReadWriteOnce), string(corev1.ReadWriteOncePod), string(corev1.ReadWriteMany),
	string(corev1.ReadOnlyMany),
}

// claimFlags are those of a command that may make a claim.
type claimFlags struct{ class, access string }

func (a *app) addClaimFlags(cmd *cobra.Command, defaultClass, defaultAccess string) *claimFlags {
	flags := &claimFlags{}
	cmd.Flags().StringVar(&flags.class, "class", "", "The class of a new claim (default: "+defaultClass+")")
	cmd.Flags().StringVar(&flags.access, "access-mode", "",
		"The access mode of a new claim (default: "+defaultAccess+")")
	completeFlag(cmd, "access-mode", cobra.FixedCompletions(accessModes, cobra.ShellCompDirectiveNoFileComp))
	completeFlag(cmd, "class", a.complete(func(ctx context.Context, _ []string) []string {
		return names(a.kube.StorageV1().StorageClasses().List(ctx, metav1.ListOptions{}))
	}))
	return flags
}

// accessMode is empty if none was given.
func (f *claimFlags) accessMode() (corev1.PersistentVolumeAccessMode, error) {
	if f.access != "" && !slices.Contains(accessModes, f.access) {
		return "", fmt.Errorf("--access-mode is %q: use one of %v", f.access, accessModes)
	}
	return corev1.PersistentVolumeAccessMode(f.access), nil
}

const completionTimeout = 5 * time.Second

// candidates lists what may follow the arguments so far.
type candidates func(ctx context.Context, args []string) []string

// complete offers candidates from the cluster. A failure offers none: a prompt is no place for an error.
func (a *app) complete(list candidates) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
		if a.connect() != nil {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		ctx, cancel := context.WithTimeout(cmd.Context(), completionTimeout)
		defer cancel()
		return matching(list(ctx, args), typed), cobra.ShellCompDirectiveNoFileComp
	}
}

func matching(all []string, typed string) []string {
	return slices.DeleteFunc(all, func(name string) bool {
		return !strings.HasPrefix(name, typed) || plain(name) != name
	})
}

func completeFlag(cmd *cobra.Command, flag string, complete cobra.CompletionFunc) {
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc(flag, complete))
}

func (a *app) completeContexts(_ *cobra.Command, _ []string, typed string) ([]string, cobra.ShellCompDirective) {
	file, _ := a.kubeconfig.RawConfig()
	return matching(slices.Sorted(maps.Keys(file.Contexts)), typed), cobra.ShellCompDirectiveNoFileComp
}

func (a *app) namespaceNames(ctx context.Context, _ []string) []string {
	return names(a.kube.CoreV1().Namespaces().List(ctx, metav1.ListOptions{}))
}

func (a *app) nodeNames(ctx context.Context, _ []string) []string {
	drivers, _ := a.nodes.Drivers(ctx)
	return slices.Sorted(maps.Keys(drivers))
}

func (a *app) claimNames(ctx context.Context, _ []string) []string {
	return names(a.kube.CoreV1().PersistentVolumeClaims(a.namespace).List(ctx, metav1.ListOptions{}))
}

// names gives the names in the result of a List.
func names(list runtime.Object, err error) (found []string) {
	if err != nil {
		return nil
	}
	items, _ := meta.ExtractList(list)
	for _, item := range items {
		if object, named := item.(metav1.Object); named {
			found = append(found, object.GetName())
		}
	}
	return found
}

// completeInTurn completes each argument from its own list.
func (a *app) completeInTurn(lists ...candidates) cobra.CompletionFunc {
	return a.complete(func(ctx context.Context, args []string) []string {
		if len(args) >= len(lists) {
			return nil
		}
		return lists[len(args)](ctx, args)
	})
}
