package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/archive"
	"github.com/localpath-csi/localpath-csi/pkg/node/admin"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

func exportCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "export ID > FILE", Short: "Write one instant of a volume as a tar archive", Args: cobra.ExactArgs(1),
	}
	flags := addAdminFlags(cmd)
	tied := cmd.Flags().Bool("until-input-ends", false, "")
	cmd.Flag("until-input-ends").Hidden = true // for the plugin
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if term.IsTerminal(int(os.Stdout.Fd())) {
			return errors.New("an archive is not for a terminal: redirect the output to a file")
		}
		ctx, cancel := context.WithCancel(cmd.Context())
		defer cancel()
		if *tied {
			go func() {
				_, _ = io.Copy(io.Discard, os.Stdin)
				cancel()
				time.Sleep(time.Minute)
				os.Exit(1) // the export is stuck in a write that nobody will read
			}()
		}
		err := answer(flags, cmd.ErrOrStderr(), func() (nodeapi.Exported, error) {
			return admin.Export(ctx, flags.stateDir, volume.ID(args[0]), os.Stdout)
		}, func(w io.Writer, result nodeapi.Exported) {
			showLeftOut(w, result.LeftOut)
			row(w, "Exported %s.", volume.FormatBytes(result.Bytes))
		})
		if *tied && err == nil {
			<-ctx.Done() // an exec that ends drops the output that a slow reader has not taken
		}
		return err
	}
	return cmd
}

func importCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "import NAME < FILE",
		Short: "Make a volume with the files of a tar archive",
		Long: "Make a volume with the files of a tar archive, plain or gzipped. It has no PV:\n" +
			"give it to a claim with `kubectl localpath trash restore NAME CLAIM`.",
	}
	var request nodeapi.Import
	flags := addAdminFlags(cmd)
	size := cmd.Flags().String("size", "", "the volume's size, such as 10Gi (default: the exported volume's, or 1Gi)")
	cmd.Flags().BoolVar(&request.Block, "block", false,
		"make a raw block volume of the archive's one file, as is done for the export of one")
	cmd.Flags().StringToStringVar(&request.Parameters, "parameter", nil, "a class parameter, such as sizeLimit=hard")
	whole := cmd.Flags().String("request", "", "")
	cmd.Flag("request").Hidden = true // for the plugin: all of the above, as JSON
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		ctx, cancel := context.WithCancel(cmd.Context())
		defer cancel()
		if term.IsTerminal(int(os.Stdin.Fd())) {
			return errors.New("an archive does not come from a terminal: redirect the input from a file")
		}
		return answer(flags, cmd.OutOrStdout(), func() (nodeapi.Imported, error) {
			content := archive.Interruptible(ctx, os.Stdin)
			if *whole != "" {
				return importForPlugin(ctx, flags.stateDir, *whole, content)
			}
			content, err := completeImport(&request, args, *size, content)
			if err != nil {
				return nodeapi.Imported{}, err
			}
			return admin.Import(ctx, flags.stateDir, request, content)
		}, func(w io.Writer, imported nodeapi.Imported) {
			showLeftOut(w, imported.LeftOut)
			row(w, "Volume %s has its data at %s.", imported.Volume.ID, imported.Volume.Path)
		})
	}
	return cmd
}

// importForPlugin does not end while input is on its way: the exec would stall, and lose the error.
// Any output tells the plugin to send no more.
func importForPlugin(
	ctx context.Context, stateDir, asked string, content io.Reader,
) (imported nodeapi.Imported, err error) {
	var request nodeapi.Import
	if err = json.Unmarshal([]byte(asked), &request); err == nil {
		imported, err = admin.Import(ctx, stateDir, request, content)
	}
	if err != nil {
		fmt.Println()
		_, _ = io.Copy(io.Discard, content)
	}
	return imported, err
}

// completeImport takes what the flags leave open from the archive's start, and gives all of the archive.
func completeImport(request *nodeapi.Import, args []string, size string, content io.Reader) (io.Reader, error) {
	if len(args) != 1 {
		return nil, errors.New("import takes the name of a new volume")
	}
	quantity, err := resource.ParseQuantity(cmp.Or(size, "0"))
	if err != nil || quantity.Sign() < 0 {
		return nil, fmt.Errorf("--size is %q: use a size such as 500Mi or 10Gi", size)
	}
	label, content, err := archive.Peek(content)
	request.Name, request.Size, request.Block = args[0], cmp.Or(quantity.Value(), label.Size, 1<<30), request.Block ||
		label.Block
	return content, err
}

func showLeftOut(w io.Writer, leftOut nodeapi.LeftOut) {
	for _, kind := range slices.Sorted(maps.Keys(leftOut)) {
		row(w, "warning: %s left out: %d", kind, leftOut[kind])
	}
}
