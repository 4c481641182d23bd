package main

import (
	"encoding/json"
	"io"
	"os"

	"github.com/spf13/cobra"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/node/copyin"
)

// copyInCommands are for `kubectl localpath adopt --copy`.
func copyInCommands() []*cobra.Command {
	copier := &cobra.Command{
		Use: "copier NAME...", Short: "Copy between this pod's volumes, as standard input orders", Hidden: true,
		RunE: func(cmd *cobra.Command, names []string) error {
			c, err := copyin.Open(nodeapi.CopyFrom, nodeapi.CopyTo, names)
			if err != nil {
				return err
			}
			return copyin.Serve(cmd.Context(), c, cmd.InOrStdin(), cmd.OutOrStdout(), nodeapi.CopySilence)
		},
	}
	users := &cobra.Command{
		Use: "users", Short: "List the pods that may still write to the PVs on standard input", Hidden: true,
		Args: cobra.NoArgs,
	}
	flags := addAdminFlags(users)
	users.RunE = func(cmd *cobra.Command, _ []string) error {
		return answer(flags, cmd.OutOrStdout(), func() ([]string, error) {
			var query nodeapi.UsersQuery
			if err := json.NewDecoder(cmd.InOrStdin()).Decode(&query); err != nil {
				return nil, err
			}
			return copyin.Users("/proc", os.Getenv("KUBELET_DIR"), query)
		}, func(w io.Writer, pods []string) {
			for _, pod := range pods {
				row(w, "%s", pod)
			}
		})
	}
	return []*cobra.Command{copier, users}
}
