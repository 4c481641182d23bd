package main

import (
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/noderpc"
	"github.com/localpath-csi/localpath-csi/pkg/node"
	"github.com/localpath-csi/localpath-csi/pkg/node/admin"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// adminCommand makes cmd send one call to the running driver, and print its answer as JSON or through show.
func adminCommand[Request, Answer any](
	cmd *cobra.Command, call noderpc.Method[Request, Answer],
	request func(cmd *cobra.Command, args []string) (Request, error), show func(io.Writer, Answer),
) *cobra.Command {
	flags := addAdminFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		return answer(flags, cmd.OutOrStdout(), func() (none Answer, _ error) {
			asked, err := request(cmd, args)
			if err != nil {
				return none, err
			}
			return call.Call(cmd.Context(), admin.Target(flags.stateDir), asked)
		}, show)
	}
	return cmd
}

type adminFlags struct{ stateDir, output string }

func addAdminFlags(cmd *cobra.Command) *adminFlags {
	flags := &adminFlags{}
	cmd.Flags().StringVar(&flags.stateDir, "state-dir", node.DefaultStateDir, "the running driver's state folder")
	cmd.Flags().StringVarP(&flags.output, "output", "o", "", "json, in place of text")
	return flags
}

// answer prints what ask gives, as JSON or through show.
func answer[Answer any](
	flags *adminFlags, to io.Writer, ask func() (Answer, error), show func(io.Writer, Answer),
) error {
	if flags.output != "" && flags.output != "json" {
		return fmt.Errorf("--output is %q: use json, or leave it out", flags.output)
	}
	result, err := ask()
	if err != nil {
		return err
	}
	if flags.output == "json" {
		return json.NewEncoder(to).Encode(result)
	}
	table := tabwriter.NewWriter(to, 0, 0, 3, ' ', 0)
	show(table, result)
	return table.Flush()
}

func noRequest(*cobra.Command, []string) (noderpc.None, error) { return noderpc.None{}, nil }

func firstArgument[Text ~string](_ *cobra.Command, args []string) (Text, error) {
	return Text(args[0]), nil
}

// row writes one line to a table, whose Flush reports any failure.
func row(table io.Writer, format string, args ...any) {
	_, _ = fmt.Fprintf(table, format+"\n", args...)
}

func disksCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "disks", Short: "List this node's disks and their problems", Args: cobra.NoArgs}
	return adminCommand(cmd, noderpc.ListDisks, noRequest, func(w io.Writer, disks []nodeapi.Disk) {
		row(w, "PATH\tSTATE\tSIZE\tFREE\tRESERVED\tVOLUMES")
		for _, d := range disks {
			row(w, "%s\t%s\t%s\t%s\t%s\t%d", d.Path, d.State,
				volume.FormatBytes(d.Size), volume.FormatBytes(d.Free), volume.FormatBytes(d.Reserved), d.Volumes)
		}
		for _, d := range disks {
			for _, problem := range d.Problems {
				row(w, "\n%s", problem)
			}
		}
	})
}

func volumesCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "volumes", Short: "List this node's volumes, standbys and snapshots, and what else lies on its disks",
		Args: cobra.NoArgs,
	}
	return adminCommand(cmd, noderpc.ListVolumes, noRequest, func(w io.Writer, found nodeapi.Inventory) {
		row(w, "ID\tCLAIM\tUSED\tSIZE\tPATH")
		for i := range found.Standbys {
			found.Standbys[i].Moving = volume.Standby
		}
		for _, v := range slices.Concat(found.Volumes, found.Arriving, found.Standbys, found.Snapshots) {
			if v.Moving != "" {
				v.Path += " (" + string(v.Moving) + ")"
			}
			row(w, "%s\t%s\t%s\t%s\t%s", v.ID, v.Claim, volume.FormatBytes(v.Used), volume.FormatBytes(v.Size), v.Path)
		}
		for _, stray := range found.Strays {
			row(w, "%q belongs to no volume, and is left alone", stray)
		}
	})
}

func offersCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "offers", Short: "Say which disks could take the kinds of volume on standard input", Args: cobra.NoArgs,
	}
	wishes := func(cmd *cobra.Command, _ []string) (asked []nodeapi.VolumeKind, err error) {
		if err := json.NewDecoder(cmd.InOrStdin()).Decode(&asked); err != nil {
			return nil, fmt.Errorf("standard input must be a JSON list of wishes (`kubectl localpath move` writes "+
				"it): %w", err)
		}
		return asked, nil
	}
	return adminCommand(cmd, noderpc.GetCapacity, wishes, func(w io.Writer, answers []nodeapi.KindCapacity) {
		for i, answer := range answers {
			for _, offer := range answer.Disks {
				row(w, "%d\t%s\t%s", i+1, offer.Disk, volume.FormatBytes(offer.Room))
			}
			if answer.Refusal != "" {
				row(w, "%d\t%s", i+1, answer.Refusal)
			}
		}
	})
}

func acceptDiskCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "accept-disk PATH",
		Short: "Take what is now at an offline disk's path as that disk",
		Long: "Take what is now at an offline disk's path as that disk. Run it after replacing a disk, " +
			"and not for one\n" +
			"that is only unmounted: the old disk's volumes then count as gone. Nothing is erased.",
		Args: cobra.ExactArgs(1),
	}
	return adminCommand(cmd, noderpc.AcceptDisk, firstArgument, func(w io.Writer, _ noderpc.None) {
		row(w, "The disk is online.")
	})
}
