package engine

import (
	"errors"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func TestAnIdleVolumeOnAnOverlayNeedsNoPause(t *testing.T) {
	on, overlay := testenv.NewFilesystem(t, "ext4", 64*mebibyte).Path, testenv.TempDir(t)
	testenv.Must(t,
		errors.Join(os.Mkdir(on+"/lower", 0o700), os.Mkdir(on+"/upper", 0o700), os.Mkdir(on+"/work", 0o700)))
	testenv.Must(t,
		unix.Mount("overlay", overlay, "overlay", 0, "lowerdir="+on+"/lower,upperdir="+on+"/upper,workdir="+on+"/work"))
	n := startNode(t, overlay+"/disk")
	v := n.create("v")
	n.mount(v, "pod")
	made, err := n.CreateSnapshot(t.Context(), "s", v.ID, volume.SnapshotClass{MaxPause: new(time.Duration(0))})
	testenv.Must(t, err)
	testenv.WantFile(t, made.HostPath()+"/data", "v")
	testenv.Must(t, n.DeleteSnapshot(made.ID))

	draft := n.disk + "/.localpath/tmp/" + string(v.ID) // what a crash in the probe would leave
	testenv.Write(t, draft, "")
	n.restart()
	n.wantOnly("v")
	n.wantIntact(v)
}
