package linux_test

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func wantMemory(t *testing.T, path, want string) {
	t.Helper()
	dir, err := linux.OpenDir(path, nil)
	testenv.Must(t, err)
	defer dir.Close()
	if got := dir.MemoryKind(); got != want {
		t.Errorf("%s is kept in %q, want %q", path, got, want)
	}
}

func TestMemoryIsToldFromDisks(t *testing.T) {
	for _, fstype := range []string{"tmpfs", "ramfs"} {
		layers := testenv.MountMemory(t, fstype, testenv.TempDir(t)+"/ram")
		wantMemory(t, layers, fstype)
		overlay := testenv.MountOverlay(t, layers)
		// As after an initramfs, no path leads to the upper layer any more.
		testenv.Must(t, unix.Unmount(layers, unix.MNT_DETACH))
		wantMemory(t, overlay, "an overlay on tmpfs")
		testenv.Must(t, testenv.Holds(overlay))
	}
	for _, fstype := range []string{"ext4", "xfs"} {
		layers := testenv.NewFilesystem(t, fstype, 320<<20).Path
		wantMemory(t, layers, "")
		wantMemory(t, testenv.MountOverlay(t, layers), "")
	}
}
