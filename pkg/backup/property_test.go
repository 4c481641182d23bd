package backup_test

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/localpath-csi/localpath-csi/pkg/restic/storage"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/tests/treetest"
)

// edit makes one change, which may not be possible in the tree as it is.
func edit(t *rapid.T, root string) {
	names := rapid.SampledFrom([]string{"a", "a.b", "b", "a/a", "a/b", "a/b/c", "b/\xff", "c"})
	path, other := root+"/"+names.Draw(t, "name"), root+"/"+names.Draw(t, "other")
	offset := rapid.Int64Range(0, 40).Draw(t, "page")*8192 + rapid.Int64Range(0, 1).Draw(t, "byte")
	length := rapid.SampledFrom([]int{1, 4096, 65536, 150_000}).Draw(t, "length")
	_ = os.MkdirAll(filepath.Dir(path), 0o755)
	switch rapid.IntRange(0, 11).Draw(t, "edit") {
	case 0, 1, 2, 3:
		_ = treetest.Overwrite(path, noise(rapid.IntRange(0, 5).Draw(t, "content"), length), offset)
	case 4:
		_ = os.Truncate(path, offset)
	case 5:
		if file, err := os.OpenFile(path, os.O_WRONLY, 0); err == nil {
			_ = unix.Fallocate(int(file.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE,
				offset, int64(length))
			file.Close()
		}
	case 6:
		_ = os.RemoveAll(path)
	case 7:
		_ = unix.Rename(other, path)
	case 8:
		_ = os.Link(other, path)
	case 9:
		_ = os.Symlink("nowhere/at/all", path)
	case 10:
		_ = unix.Lsetxattr(path, "user.a", noise(length, 9), 0)
	default: // a write that hides its time
		if info, err := os.Lstat(path); err == nil && treetest.Overwrite(path, noise(offset, 1), 0) == nil {
			_ = os.Chtimes(path, time.Time{}, info.ModTime())
		}
	}
}

func TestEachPointRestoresToItsModel(t *testing.T) {
	t.Parallel()
	disk := newDisk(t, "ext4")
	rapid.Check(t, func(property *rapid.T) {
		r := newBareRig(T{t, property.Fatal}, disk, storage.Config{}, "db")
		r.keep("1h")
		edits := func() {
			for range rapid.IntRange(1, 12).Draw(property, "edits") {
				edit(property, r.source)
			}
		}
		settleAt := rapid.IntRange(0, 3).Draw(property, "settle")
		for round := range 5 {
			if edits(); round == settleAt {
				awaitSettled()
			}
			r.member.Like.Manual = rapid.Bool().Draw(property, "kept")
			c := r.start()
			if r.pass(c, idle, true); rapid.Bool().Draw(property, "held") {
				edits()
				r.pass(c, mirror.Held, true)
			}
			point := r.commit(c)
			r.must(c.Prune(t.Context()))
			c.Close()
			r.wantRestores(point.ID)
		}
		r.wantAllRestore()
		if found := r.verify(); len(found.Faults)+len(found.Damaged) > 0 {
			property.Fatal(found)
		}
		r.check()
	})
}
