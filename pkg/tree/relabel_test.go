package tree_test

import (
	"errors"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
	"github.com/localpath-csi/localpath-csi/tests/treetest"
)

func TestRelabelStaysInsideAndChangesEachFileOnce(t *testing.T) {
	p := treetest.LabelledPair(t)
	testenv.Must(t, errors.Join(os.Symlink(p.Base+"/decoy", p.Source+"/link"), unix.Mkfifo(p.Source+"/fifo", 0o600),
		os.Mkdir(p.Source+"/point", 0o755), unix.Mount(p.Base+"/decoy", p.Source+"/point", "", unix.MS_BIND, "")))
	for _, want := range []int{5, 0} {
		if changed, err := tree.Relabel(t.Context(), p.From.Dir, treetest.SomeLabel); err != nil || changed != want {
			t.Errorf("changed %d, want %d: %v", changed, want, err)
		}
	}
	for path, want := range map[string]bool{
		"source": true, "source/directory/file": true, "source/link": true, "source/fifo": true,
		"decoy": false, "decoy/secret": false,
	} {
		if treetest.HasSomeLabel(p.Base+"/"+path) != want {
			t.Errorf("%s: labelled is %v", path, !want)
		}
	}
}
