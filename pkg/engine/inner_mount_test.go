package engine

import (
	"errors"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

// sharedNode has its disk and targets on a shared mount, as a real node does.
func sharedNode(t *testing.T) *node {
	testenv.NeedRoot(t)
	n := newNode(t)
	testenv.Must(t, unix.Mount(n.base, n.base, "", unix.MS_BIND, ""))
	testenv.Must(t, unix.Mount("", n.base, "", unix.MS_PRIVATE, "")) // so that its peers are only the test's
	testenv.Must(t, unix.Mount("", n.base, "", unix.MS_SHARED, ""))
	n.restart()
	return n
}

func TestAMountInsideAVolumeReachesItsOtherTargetsAndIsNeverErased(t *testing.T) {
	decoy := testenv.TempDir(t)
	testenv.Write(t, decoy+"/keep", "precious")
	n := sharedNode(t)
	v := n.create("v")
	mounter, earlier := n.mount(v, "mounter"), n.mount(v, "earlier")
	testenv.Write(t, mounter+"/inner/hidden", "")
	testenv.Must(t, errors.Join(unix.Mount(decoy, mounter+"/inner", "", unix.MS_BIND, ""),
		os.Mkdir(mounter+"/a", 0o755), os.Mkdir(mounter+"/b", 0o755),
		unix.Mount(mounter+"/a", mounter+"/b", "", unix.MS_BIND, ""))) // this one is no user of the volume

	testenv.Must(t, n.Unpublish(v.ID, mounter))
	testenv.WantFile(t, earlier+"/inner/keep", "precious")
	testenv.Must(t, n.Unpublish(v.ID, earlier))
	later := n.mount(v, "later")
	testenv.WantFile(t, later+"/inner/keep", "precious")
	testenv.Must(t, errors.Join(n.Unpublish(v.ID, later), testenv.Holds(n.base, "disk", "state"), n.Delete(v.ID)))

	n.wantOnly()
	testenv.WantFile(t, decoy+"/keep", "precious")
	if left := testenv.MountsBelow(t, n.disk); len(left) > 0 {
		t.Errorf("the mounts %q are left", left)
	}
}

func TestATargetThatWasMountedOverIsRemoved(t *testing.T) {
	n := sharedNode(t)
	v := n.create("v")
	target := n.mount(v, "t")
	testenv.Must(t, unix.Mount("tmpfs", target, "tmpfs", 0, ""))
	testenv.Must(t, errors.Join(n.Unpublish(v.ID, target), testenv.Holds(n.base, "disk", "state")))
	n.wantIntact(v)
}
