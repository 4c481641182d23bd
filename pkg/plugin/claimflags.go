package plugin

import (
	"context"
	"fmt"
	"slices"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

var accessModes = []string{
	string(corev1.ReadWriteOnce), string(corev1.ReadWriteOncePod), string(corev1.ReadWriteMany),
	string(corev1.ReadOnlyMany),
}

// claimFlags are those of a command that may make a claim.
type claimFlags struct{ class, access string }

func (a *app) addClaimFlags(cmd *cobra.Command, defaultClass string) *claimFlags {
	flags := &claimFlags{}
	cmd.Flags().StringVar(&flags.class, "class", "", "The class of a new claim (default: "+defaultClass+")")
	cmd.Flags().StringVar(&flags.access, "access-mode", accessModes[0], "The access mode of a new claim")
	completeFlag(cmd, "access-mode", cobra.FixedCompletions(accessModes, cobra.ShellCompDirectiveNoFileComp))
	completeFlag(cmd, "class", a.complete(func(ctx context.Context, _ []string) []string {
		return names(a.kube.StorageV1().StorageClasses().List(ctx, metav1.ListOptions{}))
	}))
	return flags
}

func (f *claimFlags) accessMode() (corev1.PersistentVolumeAccessMode, error) {
	if !slices.Contains(accessModes, f.access) {
		return "", fmt.Errorf("--access-mode is %q: use one of %v", f.access, accessModes)
	}
	return corev1.PersistentVolumeAccessMode(f.access), nil
}
