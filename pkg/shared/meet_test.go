package shared

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func TestANodeThatForksDoesNotMeetItself(t *testing.T) {
	folder, w := t.TempDir(), &watcher{}
	defer w.meetAt(nil)
	for range 2 {
		dir, err := linux.OpenDir(folder, nil)
		testenv.Must(t, err)
		w.meetAt(dir)
		if met, err := dir.Meet(); met || err != nil {
			t.Fatalf("got %v and %v, want no one to be met", met, err)
		}
		inChild, err := unix.Dup(dir.Fd())
		testenv.Must(t, err)
		t.Cleanup(func() { testenv.Must(t, unix.Close(inChild)) })
	}
}
