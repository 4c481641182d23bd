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

func TestRegroupChangesAllBelowTheTopAndFollowsNoLink(t *testing.T) {
	testenv.NeedRoot(t)
	const gid = 1234
	p := treetest.NewPair(t, testenv.TempDir(t))
	testenv.Write(t, p.Source+"/directory/file", "")
	testenv.Write(t, p.Source+"/key", "")
	testenv.Must(t, errors.Join(os.Symlink(p.Base+"/decoy/secret", p.Source+"/link"),
		os.Chmod(p.Source, 0o700), os.Chmod(p.Source+"/directory", 0o700), os.Chmod(p.Source+"/directory/file", 0o600),
		os.Chmod(p.Source+"/key", 0o400), os.Chmod(p.Base+"/decoy/secret", 0o600)))
	isKey := func(s *unix.Stat_t) bool { return s.Mode&0o777 == 0o400 }
	refused, err := tree.Regroup(t.Context(), p.From.Dir, gid, isKey)
	testenv.Must(t, errors.Join(refused, err))
	for path, want := range map[string]struct {
		regrouped bool
		mode      uint32
	}{
		"source": {false, 0o700}, "source/directory": {true, 0o2770}, "source/directory/file": {true, 0o660},
		"source/key": {true, 0o400}, "source/link": {true, 0o777}, "decoy/secret": {false, 0o600},
	} {
		var stat unix.Stat_t
		testenv.Must(t, unix.Lstat(p.Base+"/"+path, &stat))
		if (stat.Gid == gid) != want.regrouped || stat.Mode&0o7777 != want.mode {
			t.Errorf("%s has group %d and mode %o", path, stat.Gid, stat.Mode&0o7777)
		}
	}
}
