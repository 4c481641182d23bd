package sanity

import (
	"bytes"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/tests/daemon"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

// streamCommand is a node's subcommand with its input, and all that it prints.
type streamCommand struct {
	*exec.Cmd
	out, said bytes.Buffer
}

func newStreamCommand(t *testing.T, d *daemon.Daemon, input io.Reader, args ...string) *streamCommand {
	c := &streamCommand{Cmd: exec.CommandContext(t.Context(), daemon.Binary(t), append(args, "--state-dir", d.Dir)...)}
	c.Stdin, c.Stdout, c.Stderr = input, &c.out, &c.said
	return c
}

func (c *streamCommand) succeeds(t *testing.T) []byte {
	t.Helper()
	if err := c.Run(); err != nil {
		t.Fatalf("%q: %v\n%s", c.Args, err, &c.said)
	}
	return c.out.Bytes()
}

func (c *streamCommand) failed(t *testing.T, err error, phrase string) {
	t.Helper()
	if err == nil || !strings.Contains(c.said.String(), phrase) {
		t.Fatalf("%q gave %v and said %q, want it to fail with %q", c.Args, err, &c.said, phrase)
	}
}

func importArchive(t *testing.T, d *daemon.Daemon, packed []byte, args ...string) nodeapi.Volume {
	t.Helper()
	var imported nodeapi.Imported
	answer := newStreamCommand(t, d, bytes.NewReader(packed), append([]string{"import", "-o", "json"}, args...)...).
		succeeds(t)
	testenv.Must(t, json.Unmarshal(answer, &imported))
	return imported.Volume
}

// archiveOfNoise gives GNU tar's archive of one file, which is larger than all the buffers on its way, and the file's
// folder.
func archiveOfNoise(t *testing.T) (packed []byte, dir string) {
	dir, noise := testenv.TempDir(t), make([]byte, 8<<20)
	_, _ = rand.Read(noise)
	testenv.Write(t, dir+"/noise", string(noise))
	testenv.Must(t, errors.Join(os.Chown(dir+"/noise", 12, 34), os.Chown(dir, 56, 78)))
	return []byte(testenv.Run(t, "tar", "-cf", "-", "-C", dir, ".")), dir
}

func TestEveryKindOfVolumeIsImportedAndExported(t *testing.T) {
	testenv.NeedRoot(t)
	d := daemon.Start(t, daemon.Options{})
	packed, source := archiveOfNoise(t)
	for name, flags := range map[string][]string{"soft": nil, "hard": {"--parameter=sizeLimit=hard"}} {
		first := importArchive(t, d, packed, append(flags, name, "--size=32Mi")...)
		second := importArchive(t, d, newStreamCommand(t, d, nil, "export", string(first.ID)).succeeds(t),
			append(flags, name+"-again")...)
		if second.Size != 32<<20 || (second.Backend == "dir") != (name == "soft") {
			t.Errorf("the second %s volume is %+v", name, second)
		}
		target := d.Dir + "/" + name
		_, err := d.NodePublishVolume(t.Context(), &csi.NodePublishVolumeRequest{
			VolumeId: string(second.ID), TargetPath: target, VolumeCapability: mountCapability(),
		})
		testenv.Must(t, err)
		testenv.Run(t, "cmp", source+"/noise", target+"/noise")
		const owners = `cd "$0" && stat -c '%n %a %u %g %Y' . *`
		if want, got := testenv.Run(t, "sh", "-c", owners, source), testenv.Run(t, "sh", "-c", owners,
			target); got != want {
			t.Errorf("the %s volume has\n%swant\n%s", name, got, want)
		}
		_, err = d.NodeUnpublishVolume(t.Context(),
			&csi.NodeUnpublishVolumeRequest{VolumeId: string(second.ID), TargetPath: target})
		testenv.Must(t, err)
	}

	first := importArchive(t, d, packed, "block", "--block", "--size=8Mi")
	second := importArchive(t, d, newStreamCommand(t, d, nil, "export", string(first.ID)).succeeds(t), "block-again")
	testenv.Run(t, "cmp", source+"/noise", second.Path)

	again := newStreamCommand(t, d, bytes.NewReader(packed), "import", "soft", "--size=32Mi")
	again.failed(t, again.Run(), "use another name")
}

func TestARefusedImportLeavesNothing(t *testing.T) {
	testenv.NeedRoot(t)
	d := daemon.Start(t, daemon.Options{})
	packed, source := archiveOfNoise(t)
	testenv.Write(t, source+"/small", "text")
	escaping := testenv.Run(t, "tar", "-cPf", "-", "-C", source, "--transform=s,small,../decoy,", "noise", "small")
	for _, c := range []struct {
		packed []byte
		flag   string
		phrase string
	}{
		{packed[:len(packed)/2], "--parameter=keepDeletedFor=1h", "truncated"},
		{packed[:1024+8<<20], "--parameter=sizeLimit=hard", "truncated"},
		{packed[:len(packed)/2], "--block", "truncated"},
		{[]byte(escaping), "--parameter=sizeLimit=soft", "outside the volume"},
		{packed, "--parameter=mdoe=0770", `"mdoe"`},
	} {
		refused := newStreamCommand(t, d, bytes.NewReader(c.packed), "import", "v", "--size=32Mi", c.flag)
		refused.failed(t, refused.Run(), c.phrase)
		testenv.Eventually(t, func() error { return pristine(d.Disks[0]) })
	}
	small := newStreamCommand(t, d, bytes.NewReader(packed), "import", "v", "--block", "--size=4Mi")
	small.failed(t, small.Run(), "does not fit")
	testenv.Eventually(t, func() error { return errors.Join(pristine(d.Disks[0]), testenv.NoLoops(t, d.Dir)) })
}

func TestAnImportThatIsCutOffLeavesNothing(t *testing.T) {
	testenv.NeedRoot(t)
	d := daemon.Start(t, daemon.Options{})
	packed, _ := archiveOfNoise(t)
	for _, cut := range []func(*streamCommand) error{
		func(c *streamCommand) error { return c.Process.Signal(os.Interrupt) },
		func(c *streamCommand) error { return c.Process.Kill() },
		func(c *streamCommand) error { d.Kill(); d.Restart(); return c.Process.Signal(os.Interrupt) },
	} {
		importing := newStreamCommand(t, d, nil, "import", "v")
		input, err := importing.StdinPipe()
		testenv.Must(t, errors.Join(err, importing.Start()))
		_, err = input.Write(packed[:len(packed)/2])
		testenv.Must(t, err)
		testenv.Eventually(t, func() error {
			if drafts, _ := filepath.Glob(d.Disks[0] + "/.localpath/tmp/*/noise"); len(drafts) == 0 {
				return errors.New("the import has not begun")
			}
			return nil
		})
		testenv.Must(t, cut(importing))
		importing.failed(t, importing.Wait(), "")
		testenv.Eventually(t, func() error { return pristine(d.Disks[0]) })
	}
}

func TestAnExportThatIsCutOffSaysSoAndFreesItsVolume(t *testing.T) {
	testenv.NeedRoot(t)
	d := daemon.Start(t, daemon.Options{})
	packed, _ := archiveOfNoise(t)
	for name, cut := range map[string]func(id string, lifeline io.Closer){
		"caller": func(id string, lifeline io.Closer) { testenv.Must(t, lifeline.Close()); deleteOnceFree(t, d, id) },
		"driver": func(string, io.Closer) { d.Kill(); d.Restart() },
		"pod": func(id string, _ io.Closer) {
			_, err := d.NodePublishVolume(t.Context(), &csi.NodePublishVolumeRequest{
				VolumeId: id, TargetPath: d.Dir + "/target", VolumeCapability: mountCapability(),
			})
			testenv.Must(t, err)
			_, err = d.NodeUnpublishVolume(t.Context(),
				&csi.NodeUnpublishVolumeRequest{VolumeId: id, TargetPath: d.Dir + "/target"})
			testenv.Must(t, err)
		},
	} {
		id := string(importArchive(t, d, packed, name).ID)
		exporting := newStreamCommand(t, d, nil, "export", id, "--until-input-ends")
		exporting.Stdout = nil
		lifeline, err := exporting.StdinPipe()
		testenv.Must(t, err)
		output, err := exporting.StdoutPipe()
		testenv.Must(t, errors.Join(err, exporting.Start()))
		var received bytes.Buffer
		_, err = io.CopyN(&received, output, 1<<20)
		testenv.Must(t, err)

		cut(id, lifeline)
		_, err = io.Copy(&received, output)
		testenv.Must(t, err)
		exporting.failed(t, exporting.Wait(), map[string]string{"driver": "try again", "pod": "try again"}[name])
		list := exec.CommandContext(t.Context(), "tar", "-tf", "-")
		list.Stdin = &received
		if complaint, err := list.CombinedOutput(); err == nil || !bytes.Contains(complaint, []byte("Unexpected EOF")) {
			t.Errorf("cut off by the %s, tar says %v: %s", name, err, complaint)
		}
		if name != "caller" {
			deleteOnceFree(t, d, id)
		}
	}
	unknown := newStreamCommand(t, d, nil, "export", "../decoy")
	if unknown.failed(t, unknown.Run(), "localpath-csi volumes"); unknown.out.Len() > 0 {
		t.Errorf("a refused export wrote %d bytes", unknown.out.Len())
	}
}

func deleteOnceFree(t *testing.T, d *daemon.Daemon, id string) {
	t.Helper()
	testenv.Eventually(t, func() error {
		if said, err := d.Admin("delete", id); err != nil {
			return fmt.Errorf("%w: %s", err, said)
		}
		return nil
	})
}
