package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"time"

	"github.com/spf13/cobra"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/noderpc"
	"github.com/localpath-csi/localpath-csi/pkg/node/admin"
)

const forPlugin = "standard input must be JSON, as `kubectl localpath` writes it: %w"

func pointsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "points", Short: "List the backups or snapshots that standard input asks for", Args: cobra.NoArgs,
		Hidden: true,
	}
	query := func(cmd *cobra.Command, _ []string) (asked nodeapi.PointsQuery, err error) {
		if err := json.NewDecoder(cmd.InOrStdin()).Decode(&asked); err != nil {
			return asked, fmt.Errorf(forPlugin, err)
		}
		return asked, nil
	}
	return adminCommand(cmd, noderpc.ListPoints, query, func(w io.Writer, all []nodeapi.Points) {
		for _, found := range all {
			for _, point := range found.Points {
				row(w, "%s\t%s\t%s", found.Claim, point.ShortID(), point.Time.Format(time.RFC3339))
			}
		}
	})
}

func taskCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "task", Short: "Do the task on standard input, for as long as that stays open", Args: cobra.NoArgs,
		Hidden: true,
	}
	flags := addAdminFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		var task nodeapi.Task
		if err := json.NewDecoder(cmd.InOrStdin()).Decode(&task); err != nil {
			return fmt.Errorf(forPlugin, err)
		}
		ctx, cancel := context.WithCancel(cmd.Context())
		defer cancel()
		go func() {
			_, _ = io.Copy(io.Discard, cmd.InOrStdin())
			cancel()
		}()
		lines := json.NewEncoder(cmd.OutOrStdout())
		result, err := admin.RunTask(ctx, flags.stateDir, task, func(p nodeapi.Progress) {
			if lines.Encode(nodeapi.TaskLine{Progress: &p}) != nil {
				cancel()
			}
		})
		if err == nil {
			err = lines.Encode(nodeapi.TaskLine{Result: &result})
		}
		if err == nil {
			<-ctx.Done() // an exec that ends drops the output that a slow reader has not taken
		}
		return err
	}
	return cmd
}
