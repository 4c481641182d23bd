package backup_test

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/backup/scan"
	"github.com/localpath-csi/localpath-csi/pkg/restic/storage"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/s3test"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
	"github.com/localpath-csi/localpath-csi/tests/treetest"
)

// userACL lets user 1234 read, beside the owner.
const userACL = "\x02\x00\x00\x00" + "\x01\x00\x07\x00\xff\xff\xff\xff" + "\x02\x00\x04\x00\xd2\x04\x00\x00" +
	"\x04\x00\x05\x00\xff\xff\xff\xff" + "\x10\x00\x05\x00\xff\xff\xff\xff" + "\x20\x00\x00\x00\xff\xff\xff\xff"

// plantOddities makes one of everything, in few bytes.
func (r *rig) plantOddities() {
	at := func(name string) string { return r.source + "/" + name }
	for _, name := range []string{"plain", "setuid", "acl/file", "\xff\xfe", "a\"b\\c\n<\u2028é", "d/e/linked"} {
		r.write(name, []byte(name), 0)
	}
	r.write("empty", nil, 0)
	r.write("sparse", []byte("middle"), 1<<20+5000)
	r.write("zeros", make([]byte, 200<<10), 0)
	r.must(errors.Join(
		os.Truncate(at("sparse"), 3<<20+1), os.Mkdir(at("bare"), 0o700),
		os.Link(at("d/e/linked"), at("a-link")), os.Link(at("d/e/linked"), at("z-link")),
		os.Symlink("../\xff\xfe", at("raw-text")), os.Symlink("/nowhere", at("dangling")),
		os.Lchown(at("dangling"), 7, 8), os.Chown(at("setuid"), 1000, 2000), unix.Chmod(at("setuid"), 0o6755),
		unix.Mkfifo(at("fifo"), 0o640), unix.Mknod(at("socket"), unix.S_IFSOCK|0o600, 0),
		unix.Mknod(at("char"), unix.S_IFCHR|0o600, int(unix.Mkdev(240, 300))),
		unix.Mknod(at("block"), unix.S_IFBLK|0o600, int(unix.Mkdev(241, 1))),
		unix.Setxattr(at("plain"), "user.a", []byte("\x00\xff"), 0), unix.Setxattr(at("plain"), "user.empty", nil, 0),
		unix.Setxattr(at("acl/file"), "system.posix_acl_access", []byte(userACL), 0),
		unix.Setxattr(at("acl"), "system.posix_acl_default", []byte(userACL), 0),
		unix.Setxattr(at("empty"), "user.\xff", []byte("raw"), 0), unix.Lsetxattr(at("dangling"), "trusted.a", nil, 0),
		unix.UtimesNano(at("plain"), []unix.Timespec{{}, {Sec: -86400, Nsec: 123456789}}),
		os.Chown(r.source, 5, 6), unix.Chmod(r.source, 0o3775),
	))
}

func TestRestoreIsExact(t *testing.T) {
	t.Parallel()
	for name, remote := range map[string]func(testing.TB) storage.Config{
		"bucket":    func(t testing.TB) storage.Config { return s3test.Shared(t).Config(rand.Text()) },
		"folder":    newFolder,
		"snapshots": func(testing.TB) storage.Config { return storage.Config{} },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newBareRig(t, newDisk(t, "ext4"), remote(t), "db")
			if name == "bucket" {
				r.withQuickKey()
			}
			r.plantOddities()
			r.write("large", noise(1, 9<<20+17), 0)
			r.write(strings.Repeat("deep/", 60)+"file", []byte("deep"), 0)
			if name == "snapshots" { // 1200 such names take over 1 MiB in a tree
				for i := range 1200 {
					r.write(fmt.Sprint("wide/", strings.Repeat("\xff", 200), i), []byte{byte(i)}, 0)
				}
			}
			point := r.capture()
			path, err := r.restore(point.ID)
			r.must(err)
			wantSame(t, r.models[point.ID], treetest.Inventory(t, path))
			var sparse unix.Stat_t
			if r.must(unix.Stat(path+"/sparse", &sparse)); sparse.Blocks*512 != 4096 {
				t.Errorf("a file with one block has %d bytes of them", sparse.Blocks*512)
			}

			r.check()
			r.restic("restore", "--no-lock", point.ID, "--target", r.disk+"/stock")
			// restic makes no sockets, and has no form for the name of that attribute.
			differs := func(line string) bool {
				return strings.HasPrefix(line, `"/socket"`) || strings.HasPrefix(line, `"/empty"`)
			}
			wantSame(t, slices.DeleteFunc(r.models[point.ID], differs),
				slices.DeleteFunc(treetest.Inventory(t, r.disk+"/stock/data"), differs))
		})
	}
}

func TestImage(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.member.Place.Name, r.member.Like.Block = "image", true
	r.write("image", noise(1, 300<<10), 4096)
	r.write("image", noise(2, 512), 19<<20)
	r.must(os.Truncate(r.source+"/image", 20<<20))
	point := r.capture()
	_, err := r.restore(point.ID)
	wantKind(t, err, volume.ErrInvalid)

	to := tree.Place{Dir: openDir(t, r.disk+"/to"), Name: "larger"}
	r.must(os.WriteFile(r.disk+"/to/larger", make([]byte, 21<<20), 0o600))
	r.must(r.client.Restore(t.Context(), r.member.Repository, point.ID, to, nil))
	want, _ := os.ReadFile(r.source + "/image")
	if got, _ := os.ReadFile(r.disk + "/to/larger"); !bytes.Equal(got, append(want, make([]byte, 1<<20)...)) {
		t.Error("the image differs")
	}
	if r.check(); r.restic("dump", "--no-lock", point.ID, "/"+scan.ImageName) != string(want) {
		t.Error("restic gives another image")
	}
}

func TestLimits(t *testing.T) {
	t.Parallel()
	r := newBareRig(t, testenv.MountMemory(t, "tmpfs", testenv.TempDir(t)+"/disk"), storage.Config{}, "db")
	attempt := func() (points []volume.Point, err error) { // an inventory cannot reach so deep
		c := r.start()
		defer c.Close()
		if _, err = c.Pass(t.Context(), idle); err == nil {
			points, _, err = c.Commit(t.Context())
		}
		return points, err
	}
	r.write("vast", []byte{1}, 17<<40)
	_, err := attempt()
	wantError(t, err, "16Ti")
	r.must(os.Remove(r.source + "/vast"))

	deepest := r.member.Place.Dir.Fd()
	descend := func() {
		r.must(unix.Mkdirat(deepest, "dir", 0o755))
		deepest, err = tree.OpenDir(deepest, "dir")
		r.must(err)
		fd := deepest
		t.Cleanup(func() { _ = unix.Close(fd) })
	}
	for range scan.MaxDepth {
		descend()
	}
	r.must(errors.Join(unix.Mkfifoat(deepest, "a", 0o600), unix.Linkat(deepest, "a", deepest, "b", 0)))
	points, err := attempt()
	r.must(err)
	path, err := r.restore(points[0].ID)
	r.must(err)
	if found := testenv.Run(t, "find", path, "-type", "p", "-printf", "%d %n,"); found != "2049 2,2049 2," {
		t.Errorf("the depths and links of the FIFOs are %q", found)
	}
	descend()
	_, err = attempt()
	wantError(t, err, "directories deep")
}

func TestMountsAreLeftOut(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	testenv.Write(t, testenv.MountMemory(t, "tmpfs", r.source+"/mounted")+"/secret", "another volume's")
	c := r.start()
	r.pass(c, idle, true)
	points, warnings, err := c.Commit(t.Context())
	if r.must(err); len(warnings) != 1 || points[0].Files != 0 {
		t.Errorf("got %v and the warnings %q", points, warnings)
	}
}
