//go:build vm

package nfs

import (
	"bytes"
	"io"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/archive"
	"github.com/localpath-csi/localpath-csi/pkg/archive/tartree"
	"github.com/localpath-csi/localpath-csi/pkg/backup"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/soak"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
	"github.com/localpath-csi/localpath-csi/tests/treetest"
)

func TestVMTreesOnNFS(t *testing.T) {
	exports := map[string][]string{"root_squash": {"4.2"}}
	if soak.Long() {
		exports = map[string][]string{"root_squash": {"3", "4.2"}, "no_root_squash": {"4.2"}}
	}
	for options, versions := range exports {
		server := testenv.NewNFS(t, options)
		for _, version := range versions {
			s := share{
				disk: server.Folder, mount: server.Mount(version).Path, other: server.Mount(version).Path,
				squashed: options == "root_squash", xattrs: version == "4.2",
			}
			for name, test := range map[string]func(share){
				"measure and remove": measureAndRemove, "copy out and in": copyOutAndIn, "later passes": laterPasses,
				"archive": packAndUnpack, "backup": backUpAndRestore, "root's files": rootsFiles,
				"refusals": refusals, "open file": removeOpenFile, "ACL": keepACL,
			} {
				t.Run(options+" "+version+" "+name, func(t *testing.T) {
					t.Parallel()
					test(s.planted(t))
				})
			}
		}
	}
}

func measureAndRemove(s share) {
	measure := func(path string) tree.Size {
		size, err := tree.Measure(s.place(path).Dir, ".", func(int) error { return nil })
		s.must(err)
		return size
	}
	want := treetest.Inventory(s, s.disk)
	if got, want := measure(s.mount), measure(s.disk); got != want {
		s.Errorf("measured %+v, want %+v", got, want)
	}
	s.wantHolds(s.disk, want)
	s.must(os.Chown(s.disk, 0, 0), unix.Chmod(s.disk, 0o1777))
	for _, name := range []string{"private", "sticky", "read-only", "closed"} {
		s.must(tree.Remove(s.Context(), s.place(s.other).Dir, name))
	}
	s.must(testenv.Holds(s.disk))
}

func (s share) copy(from, to string) *mirror.Copy {
	return mirror.NewCopy(s.place(from), s.place(to), mirror.Options{Reflink: true})
}

func (s share) wantExact(c *mirror.Copy) {
	s.Helper()
	if !treetest.MustPass(s, c, mirror.Idle).Exact {
		s.Fatal("the pass is not exact")
	}
}

func copyOutAndIn(s share) {
	want, out, in := treetest.Inventory(s, s.disk), s.local(), s.folder(s.T)
	s.wantExact(s.copy(s.mount, out))
	s.wantHolds(s.disk, want)
	s.wantHolds(out, want)
	s.wantExact(s.copy(out, in.mount))
	s.wantHolds(in.disk, want)
}

// laterPasses has another node change the source, of which this node's caches know nothing.
func laterPasses(s share) {
	to := s.folder(s.T)
	times, err := mirror.ProbeMmapTimes(s.place(to.mount).Dir, "probe")
	s.must(err)
	c := mirror.NewCopy(s.place(s.mount), s.place(to.mount), mirror.Options{MmapTimes: times})
	time.Sleep(1100 * time.Millisecond) // so that a pass trusts what it has seen
	treetest.MustPass(s, c, mirror.Live)
	s.must(as(alice, func() error {
		s.must(treetest.Overwrite(s.other+"/private/secret", []byte("PRIVATE"), 0),
			os.Truncate(s.other+"/private/sparse", 0), os.Truncate(s.other+"/private/sparse", 200<<10),
			os.Remove(s.other+"/sticky/alice"), os.Mkdir(s.other+"/sticky/alice", 0o500))
		return nil
	}), os.RemoveAll(s.disk+"/closed/closed"), os.Chown(s.disk+"/read-only/file", alice, bob))
	s.wantExact(c)
	s.wantHolds(to.disk, treetest.Inventory(s, s.disk))
}

func (s share) pack(from string) io.Reader {
	var packed bytes.Buffer
	place := s.place(from)
	s.must(mirror.ReadUnchanged(s.Context(), place, func() error {
		_, err := tartree.Pack(s.Context(), &packed, place, archive.Label{})
		return err
	}))
	return &packed
}

func (s share) unpack(packed io.Reader, to string) error {
	_, err := tartree.Unpack(s.Context(), packed, s.place(to), noReserve)
	return err
}

func packAndUnpack(s share) {
	want, to := treetest.Inventory(s, s.disk), s.folder(s.T)
	s.must(s.unpack(s.pack(s.mount), to.mount))
	s.wantHolds(s.disk, want)
	s.wantHolds(to.disk, want)
}

func backUpAndRestore(s share) {
	history, to := s.folder(s.T), s.folder(s.T)
	s.must(os.Chown(s.disk, alice, alice), os.Chown(to.disk, alice, alice), os.Chmod(s.disk, 0o700))
	client := backup.Client{Keeping: volume.Snapshots, HostRoot: "/"}
	member := backup.Member{
		Repository: backup.Repository{
			Claim: volume.Claim{Namespace: "ns", Name: "db"}, History: s.place(history.mount).Dir,
		},
		Place: s.place(s.mount), Reserve: noReserve, MmapTimes: mirror.MmapTimesOnWrite,
		Volume: "volume", Made: time.Now(), Like: volume.Point{Volume: "pv", Line: "pv", Size: 1 << 30},
	}
	capture, err := client.StartCapture(s.Context(), []backup.Member{member}, false)
	s.must(err)
	_, err = capture.Pass(s.Context(), mirror.Live)
	s.must(err, as(alice, func() error { return treetest.Overwrite(s.other+"/private/secret", []byte("PRIVATE"), 0) }))
	want := treetest.Inventory(s, s.disk)
	_, err = capture.Pass(s.Context(), mirror.Idle)
	s.must(err)
	points, _, err := capture.Commit(s.Context())
	s.must(err, capture.Prune(s.Context()))
	capture.Close()
	s.must(client.Restore(s.Context(), member.Repository, points[0].ID, s.place(to.mount), nil))
	s.wantHolds(s.disk, want)
	s.wantHolds(to.disk, want)
}

// bothWays fills a new folder of the share from a local one by a copy, and another by an archive.
func (s share) bothWays(from string, check func(to share, err error)) {
	to := s.folder(s.T)
	_, err := s.copy(from, to.mount).Pass(s.Context(), mirror.Idle)
	check(to, err)
	to = s.folder(s.T)
	check(to, s.unpack(s.pack(from), to.mount))
}

func rootsFiles(s share) {
	from := s.local()
	testenv.Write(s, from+"/root/file", "root")
	testenv.Write(s, from+"/root/alice", "alice")
	s.must(os.Chown(from+"/root/alice", alice, 0), os.Chown(from+"/root/file", 0, bob),
		os.Chown(from, bob, bob), os.Chmod(from, 0o700))
	want := map[string][3]uint32{
		"": {bob, bob, 0o700}, "root": {0, 0, 0o755}, "root/file": {0, bob, 0o644}, "root/alice": {alice, 0, 0o644},
	}
	if s.squashed {
		want = map[string][3]uint32{
			"": {nobody, nobody, 0o777}, "root": {nobody, nobody, 0o755},
			"root/file": {nobody, bob, 0o644}, "root/alice": {alice, nobody, 0o644},
		}
	}
	s.bothWays(from, func(to share, err error) {
		s.must(err)
		for name, want := range want {
			var stat unix.Stat_t
			s.must(unix.Stat(to.disk+"/"+name, &stat))
			if got := [3]uint32{stat.Uid, stat.Gid, stat.Mode & 0o7777}; got != want {
				s.Errorf("%q has the owner, group and mode %v, want %v", name, got, want)
			}
		}
	})
}

// refusals checks that what NFS cannot store or give is never left out in silence.
func refusals(s share) {
	from := s.local()
	testenv.Write(s, from+"/file", "")
	s.must(unix.Setxattr(from+"/file", "trusted.mark", []byte("1"), 0))
	s.bothWays(from, func(_ share, err error) { s.wantError(err, "file", "does not take", "trusted.mark") })
	if s.squashed {
		s.must(os.WriteFile(s.disk+"/of-root", []byte("data"), 0o600))
		_, err := s.copy(s.mount, s.local()).Pass(s.Context(), mirror.Idle)
		s.wantError(err, "of-root", "no_root_squash")
	}
}

func removeOpenFile(s share) {
	testenv.Write(s, s.mount+"/volume/file", "data")
	file, err := os.Open(s.mount + "/volume/file")
	s.must(err, os.Remove(file.Name()))
	s.wantError(tree.Remove(s.Context(), s.place(s.mount).Dir, "volume"), ".nfs", "still open")
	s.must(file.Close())
	testenv.Eventually(s, func() error { return tree.Remove(s.Context(), s.place(s.mount).Dir, "volume") })
}

// keepACL copies an ACL that lets user 1234 read. NFS 4 shows it in a form of its own.
func keepACL(s share) {
	const acl = "\x02\x00\x00\x00" + "\x01\x00\x06\x00\xff\xff\xff\xff" + "\x02\x00\x04\x00\xd2\x04\x00\x00" +
		"\x04\x00\x00\x00\xff\xff\xff\xff" + "\x10\x00\x04\x00\xff\xff\xff\xff" + "\x20\x00\x00\x00\xff\xff\xff\xff"
	from, to := s.folder(s.T), s.folder(s.T)
	testenv.Write(s, from.disk+"/file", "data")
	s.must(os.Chown(from.disk+"/file", alice, alice),
		unix.Setxattr(from.disk+"/file", "system.posix_acl_access", []byte(acl), 0))
	s.wantExact(s.copy(from.mount, to.mount))
	s.wantHolds(to.disk, treetest.Inventory(s, from.disk))
}
