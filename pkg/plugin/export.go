package plugin

import (
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/spf13/cobra"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/backup"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

func (a *app) exportCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "export CLAIM [-f FILE]",
		Short: "Write one instant of a claim as a tar archive",
		Long: `Write one instant of a claim as a tar archive.

Its pods go on running. While they do, the node takes a temporary snapshot, which needs room and pauses them briefly.`,
		Example: `  # Back up claim data. The file gets its name only when it is whole.
  kubectl localpath export data -f data.tar.gz

  # See what the claim holds
  kubectl localpath export data | tar -tvf -`,
		Args:              takes(1, 1, "one claim"),
		ValidArgsFunction: a.completeInTurn(a.claimNames),
	}
	file := cmd.Flags().StringP("filename", "f", "-",
		"The file to write, gzipped if it ends in .gz or .tgz; - is standard output")
	a.addNodeTimeout(cmd)
	cmd.RunE = a.run(func(ctx context.Context, args []string) error {
		if *file == "-" && isTerminal(a.out) {
			return errors.New("an archive is not for a terminal: pass -f FILE, or redirect the output")
		}
		claim := a.namedClaim(args[0])
		source, err := backup.Find(ctx, a.cluster, claim)
		if err != nil {
			return err
		}
		var result nodeapi.Exported
		start := time.Now()
		err = a.writeOutput(*file, func(to io.Writer) (err error) {
			var sent meter
			defer a.status(sent.line("Exporting", 0))()
			result, err = source.Export(ctx, a.nodes, io.MultiWriter(to, &sent))
			return err
		})
		if err != nil {
			return err
		}
		a.warnLeftOut(result.LeftOut)
		a.note("Exported claim %s from node %s: %s in %v.", claim, source.Node, volume.FormatBytes(result.Bytes),
			time.Since(start).Round(time.Second/10))
		return nil
	})
	return cmd
}

func (a *app) warnLeftOut(leftOut nodeapi.LeftOut) {
	for _, kind := range slices.Sorted(maps.Keys(leftOut)) {
		a.note("warning: %s left out: %d", kind, leftOut[kind])
	}
}

// meter counts the bytes that are written to it.
type meter struct{ bytes atomic.Int64 }

func (m *meter) Write(p []byte) (int, error) {
	m.bytes.Add(int64(len(p)))
	return len(p), nil
}

// line is for status. A total of 0 is unknown.
func (m *meter) line(doing string, total int64) func(time.Duration) string {
	return func(taken time.Duration) string {
		bytes := m.bytes.Load()
		if bytes == 0 {
			return fmt.Sprintf("%s: waiting for the node... %v", doing, taken.Round(time.Second))
		}
		rate := int64(float64(bytes) / taken.Seconds())
		return fmt.Sprintf("%s: %s at %s/s, %v %s", doing, volume.FormatBytes(bytes), volume.FormatBytes(rate),
			taken.Round(time.Second), bar(bytes, total))
	}
}

// writeOutput gives write the standard output for "-", and otherwise a file, which gets its name only if write
// succeeds.
func (a *app) writeOutput(name string, write func(io.Writer) error) error {
	if name == "-" {
		return write(a.out)
	}
	if strings.HasSuffix(name, ".gz") || strings.HasSuffix(name, ".tgz") {
		write = gzipped(write)
	}
	if found, err := os.Stat(name); err == nil && !found.Mode().IsRegular() {
		return writeDevice(name, write)
	}
	if target, err := filepath.EvalSymlinks(name); err == nil {
		name = target
	}
	draft, err := os.CreateTemp(filepath.Dir(name), ".localpath-export-*.partial")
	if err != nil {
		return fmt.Errorf("cannot write in %s: %w", filepath.Dir(name), errors.Unwrap(err))
	}
	if err = write(draft); err == nil {
		err = draft.Sync()
	}
	if err = errors.Join(err, draft.Close()); err == nil {
		err = os.Rename(draft.Name(), name)
	}
	if err != nil {
		return errors.Join(err, os.Remove(draft.Name()))
	}
	return syncFolder(filepath.Dir(name))
}

func gzipped(write func(io.Writer) error) func(io.Writer) error {
	return func(to io.Writer) error {
		packed, _ := gzip.NewWriterLevel(to, gzip.BestSpeed) // the level is valid
		if err := write(packed); err != nil {
			return err
		}
		return packed.Close()
	}
}

// writeDevice serves a FIFO or a device, which must not be replaced.
func writeDevice(name string, write func(io.Writer) error) error {
	device, err := os.OpenFile(name, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	if isTerminal(device) {
		return errors.Join(fmt.Errorf("%s is a terminal: name a file", name), device.Close())
	}
	return errors.Join(write(device), device.Close())
}

func syncFolder(name string) error {
	if runtime.GOOS == "windows" { // which has no such call
		return nil
	}
	folder, err := os.Open(name)
	if err != nil {
		return err
	}
	return errors.Join(folder.Sync(), folder.Close())
}
