package plugin

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/localpath-csi/localpath-csi/pkg/archive"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/backup"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/decompress"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	mebibyte, gibibyte = 1 << 20, 1 << 30
	largestClaim       = 1 << 60
)

type importFlags struct {
	file, size string
	block      bool
	*claimFlags
}

func (a *app) importCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "import NEW-CLAIM [-f FILE]",
		Short: "Make a claim with the files of a tar archive",
		Long: `Make a claim with the files of a tar archive: plain, or compressed with gzip, zstd, xz or bzip2.

The claim appears only when its node holds all of the archive. If the import fails before that, nothing is left.`,
		Example: `  # Restore a backup as claim data
  kubectl localpath import data -f data.tar.gz

  # Copy a claim to another cluster
  kubectl localpath export data --context old | kubectl localpath import data --context new --yes

  # Fill a claim from a folder of this machine
  tar -C site -cf - . | kubectl localpath import site --size 5Gi --node worker-1 --yes`,
		Args:              takes(1, 1, "the name of a new claim"),
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	flags := importFlags{claimFlags: a.addClaimFlags(cmd, "one like the exported claim's",
		"ReadWriteMany in a shared class, and else ReadWriteOnce")}
	a.addNodeFlags(cmd)
	cmd.Flag("node").Usage = "The node that gets the volume (default: the one with the most room)"
	cmd.Flags().StringVarP(&flags.file, "filename", "f", "-", "The archive; - is standard input")
	cmd.Flags().StringVar(&flags.size, "size",
		"", "The claim's size, such as 10Gi (default: the exported claim's, or enough for a file's content, or 1Gi)")
	cmd.Flags().BoolVar(&flags.block, "block", false,
		"Make a raw block claim of the archive's one file, as is done for the export of one")
	a.addPlanFlags(cmd)
	cmd.RunE = a.run(func(ctx context.Context, args []string) error {
		input := a.in
		if flags.file != "-" {
			file, err := os.Open(flags.file)
			if err != nil {
				return err
			}
			defer file.Close()
			input = file
		}
		if isTerminal(input) {
			return errors.New("an archive does not come from a terminal: pass -f FILE, or pipe one in")
		}
		return a.importClaim(ctx, a.namedClaim(args[0]), input, flags)
	})
	return cmd
}

func (a *app) importClaim(ctx context.Context, claim volume.Claim, input io.Reader, flags importFlags) error {
	access, err := flags.accessMode()
	if err != nil {
		return err
	}
	size, err := parseSize(flags.size)
	if err != nil {
		return err
	}
	whole := regularFile(input)
	var sent meter
	content, err := decompress.Open(ctx, io.TeeReader(archive.Interruptible(ctx, input), &sent))
	if err != nil {
		return err
	}
	compressed := decompress.WasCompressed(content)
	label, content, err := archive.Peek(content)
	if err != nil {
		return err
	}
	limit := claimLimit(size, label.Size, label.Block || flags.block)
	label.Block = label.Block || flags.block
	if size > 0 {
		label.Size = size
	} else if label.Size <= 0 {
		if label.Size, err = a.fittingSize(ctx, whole, label.Block); err != nil {
			return err
		}
	}
	plan, err := asking(a, func() (*backup.Plan, error) {
		return backup.PlanImport(ctx, a.cluster,
			backup.Request{Claim: claim, Label: label, Class: flags.class, AccessMode: access})
	})
	if err != nil {
		return err
	}
	a.noteNewClaim(plan)
	goOn, err := a.confirm(ctx, "Go on?")
	if goOn {
		done := a.status(sent.line("Importing", whole.Size()))
		if content = archive.Checked(ctx, content, limit); compressed { // or it could be many times as much to send
			content = archive.Gzipped(ctx, content)
		}
		err = plan.Apply(ctx, a.nodes, content)
		done()
	}
	if err != nil {
		if ctx.Err() != nil && plan.Path != "" { // running it again would import a second copy
			a.note("The archive is imported. Look for PV %s, and give it to `kubectl localpath rebind`.", plan.Volume)
		}
		return err
	}
	a.warnLeftOut(plan.LeftOut)
	return a.print(plan, func() { a.sayNewClaim(plan) })
}

// claimLimit holds an archive to the size that was asked for, which a soft class would not. The export of a soft claim
// may have outgrown its size already, and the node compares an image with its volume.
func claimLimit(asked, exported int64, block bool) archive.Limit {
	if asked == 0 || block || exported > 0 && asked >= exported {
		return archive.Limit{}
	}
	return archive.Limit{Bytes: asked, Refusal: fmt.Errorf(
		"the archive holds more than the claim's %s: pass a larger --size", volume.FormatBytes(asked))}
}

// diskLimit spares the reading of an archive that no disk could take.
func (a *app) diskLimit(ctx context.Context) (archive.Limit, error) {
	disks, err := a.cluster.Disks(ctx)
	var most int64
	for _, disk := range disks.Items {
		most = max(most, disk.Free, disk.Room)
	}
	if most == 0 { // the plan says why
		return archive.Limit{}, err
	}
	return archive.Limit{Bytes: most, Refusal: fmt.Errorf("the archive holds more than the %s that the emptiest disk "+
		"has free: see `kubectl localpath disks`, or pass --size if a disk compresses", volume.FormatBytes(most))}, err
}

func (a *app) noteNewClaim(plan *backup.Plan) {
	kind := "claim"
	if plan.Block {
		kind = "raw block claim"
	}
	a.note("Will make the %s %s on %s, with size %s and class %q.", kind, plan.Claim, plan.Place(),
		volume.FormatBytes(plan.Size), plan.Class)
}

func (a *app) sayNewClaim(plan *backup.Plan) {
	if plan.Done {
		a.say("Claim %s is bound, with its data in %s on %s.", plan.Claim, plan.Path, plan.Place())
	}
}

func parseSize(text string) (int64, error) {
	if text == "" {
		return 0, nil
	}
	size, err := resource.ParseQuantity(text)
	if err != nil || size.CmpInt64(1) < 0 || size.CmpInt64(largestClaim) > 0 {
		return 0, fmt.Errorf("--size is %q: use a size such as 500Mi or 10Gi, of at most 1Ei", text)
	}
	return size.Value(), nil
}

// regularFile gives a second reader of what is left of an input. It is empty for one that can be read only once.
func regularFile(input io.Reader) *io.SectionReader {
	if file, isFile := input.(*os.File); isFile {
		found, statErr := file.Stat()
		if at, err := file.Seek(0, io.SeekCurrent); err == nil && statErr == nil && found.Mode().IsRegular() {
			return io.NewSectionReader(file, at, found.Size()-at)
		}
	}
	return io.NewSectionReader(nil, 0, 0)
}

// fittingSize is for an archive that states no size. It leaves a filesystem half as much again.
func (a *app) fittingSize(ctx context.Context, whole *io.SectionReader, block bool) (int64, error) {
	if whole.Size() == 0 {
		return gibibyte, nil
	}
	defer a.progress("Measuring the archive")()
	limit, err := a.diskLimit(ctx)
	if err != nil {
		return 0, err
	}
	content, err := decompress.Open(ctx, whole)
	if err != nil {
		return 0, err
	}
	room, longest, err := archive.Measure(archive.Interruptible(ctx, content), limit)
	if block {
		return roundUp(longest, mebibyte), err
	}
	return roundUp(room+room/2, gibibyte), err
}

func roundUp(size, unit int64) int64 { return max(1, (min(size, largestClaim)+unit-1)/unit) * unit }
