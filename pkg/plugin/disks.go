package plugin

import (
	"context"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

func (a *app) disksCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "disks",
		Aliases: []string{"disk"},
		Short:   "List the nodes' disks and shares: state, free and reserved space",
		Example: `  # Every disk
  kubectl localpath disks

  # One node's, with the room that is left for hard volumes
  kubectl localpath disks --node worker-1 -o wide`,
		Args:              takes(0, 0, "no names (--node picks a node)"),
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	a.addNodeFlags(cmd)
	a.addOutput(cmd)
	cmd.RunE = a.run(func(ctx context.Context, _ []string) error {
		list, err := asking(a, func() (inventory.List[inventory.Disk], error) {
			return a.cluster.DisksAndShares(ctx)
		})
		if err != nil {
			return err
		}
		if !a.structured() {
			for _, u := range list.Unreachable {
				list.Items = append(list.Items,
					inventory.Disk{Node: u.Node, Disk: nodeapi.Disk{State: inventory.Unknown}})
			}
			slices.SortStableFunc(list.Items, func(a, b inventory.Disk) int { return strings.Compare(a.Node, b.Node) })
		}
		headings := []string{
			"NODE", "PATH", "STATE", "SIZE", "FREE", "RESERVED", "TRASH", "USAGE", "VOLUMES", "+SNAPSHOTS", "+ROOM",
			"+PURGES", "+ID",
		}
		err = printList(a, list, "No disks are configured.", headings, diskRow)
		for _, disk := range list.Items {
			for _, problem := range disk.Problems {
				a.note("warning: %s", problem)
			}
		}
		return err
	})
	return cmd
}

func diskRow(d inventory.Disk) []string {
	state := d.State
	if d.Shared {
		state += ",shared"
	}
	if d.State == nodeapi.DiskOffline || d.State == inventory.Unknown {
		return []string{d.Node, d.Path, state, "", "", "", "", "", "", "", "", "", string(d.ID)}
	}
	return []string{
		d.Node, d.Path, state, volume.FormatBytes(d.Size), volume.FormatBytes(d.Free), volume.FormatBytes(d.Reserved),
		volume.FormatBytes(d.Trashed), bar(d.Size-d.Free, d.Size), strconv.Itoa(d.Volumes),
		volume.FormatBytes(d.Snapshots), volume.FormatBytes(d.Room), strconv.Itoa(d.Purges), string(d.ID),
	}
}
