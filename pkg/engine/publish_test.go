package engine

import (
	"errors"
	"fmt"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/engine/catalog"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func TestPublishIsRepeatableAcrossRestarts(t *testing.T) {
	n := startNode(t)
	v, other := n.create("v"), n.create("other")
	target := n.mount(v, "t")
	n.restart()
	n.mount(v, "t")
	if mounts := testenv.MountsBelow(t, n.base); len(mounts) != 1 {
		t.Errorf("mounts: %q", mounts)
	}
	wantError(t, n.Publish(PublishRequest{ID: v.ID, Target: target, Flags: volume.ReadOnly}), volume.ErrExists)
	wantError(t, n.Publish(PublishRequest{ID: other.ID, Target: target}), volume.ErrExists)
	wantError(t, n.Unpublish(other.ID, target), volume.ErrNotFound)
	testenv.WantFile(t, target+"/data", "v")
	testenv.Must(t,
		errors.Join(n.Unpublish(v.ID, target), n.Unpublish(v.ID, target), testenv.Holds(n.base, "disk", "state")))
}

func TestAMountedVolumeIsNotDeleted(t *testing.T) {
	n := startNode(t)
	v, longer := n.create("a b"), n.create("a b c")
	n.mount(longer, "longer")
	target := n.mount(v, "t")
	testenv.Must(t, errors.Join(os.Mkdir(target+"/sub", 0o755), os.Mkdir(n.target("subPath"), 0o755)))
	testenv.Must(t, unix.Mount(target+"/sub", n.target("subPath"), "", unix.MS_BIND, ""))
	n.restart()
	wantError(t, n.Delete(v.ID), volume.ErrRefused, target)
	testenv.Must(t, n.Unpublish(v.ID, target))
	wantError(t, n.Delete(v.ID), volume.ErrRefused, n.target("subPath"))
	n.wantIntact(v)
	testenv.Must(t, errors.Join(unix.Unmount(n.target("subPath"), 0), n.Delete(v.ID)))
}

func TestAnExclusiveVolumeHasOneTarget(t *testing.T) {
	testenv.NeedRoot(t)
	n := startNode(t)
	first := PublishRequest{ID: n.create("v").ID, Target: n.target("first"), Exclusive: true}
	second := PublishRequest{ID: first.ID, Target: n.target("second"), Exclusive: true}
	testenv.Must(t, n.Publish(first))
	n.restart()
	wantError(t, n.Publish(second), volume.ErrRefused, first.Target)
	testenv.Must(t, errors.Join(n.Publish(first), n.Unpublish(first.ID, first.Target), n.Publish(second)))
}

func TestFlagsReachEveryCopyOfAMountAndKeepTheDisksOwn(t *testing.T) {
	n := startNode(t, testenv.NewFilesystem(t, "ext4", 64<<20, "nosuid").Path)
	kubelet, peer := n.target("kubelet"), n.target("peer")
	testenv.Must(t, errors.Join(os.Mkdir(kubelet, 0o755), os.Mkdir(peer, 0o755),
		unix.Mount("tmpfs", kubelet, "tmpfs", 0, ""), unix.Mount("", kubelet, "", unix.MS_SHARED, ""),
		unix.Mount(kubelet, peer, "", unix.MS_BIND, "")))
	v := n.create("v")
	testenv.Must(t, n.Publish(PublishRequest{
		ID: v.ID, Target: kubelet + "/t", Flags: volume.NoExec | volume.NoAtime, ReaderOnly: true,
	}))
	var stat unix.Statfs_t
	testenv.Must(t, unix.Statfs(peer+"/t", &stat))
	const want = unix.ST_RDONLY | unix.ST_NOEXEC | unix.ST_NOATIME | unix.ST_NOSUID
	if stat.Flags&want != want {
		t.Errorf("the flags are %b, want %b", stat.Flags, want)
	}
	testenv.Write(t, n.mount(v, "writer")+"/new", "seen")
	testenv.WantFile(t, peer+"/t/new", "seen")
}

func TestAReadOnlyModeBesideAWritingOneDoesNotStopWrites(t *testing.T) {
	testenv.NeedRoot(t)
	n := startNode(t)
	request := n.request("v", 1)
	request.MixedAccess = true
	v, err := n.Create(t.Context(), request)
	testenv.Must(t, err)
	testenv.Must(t, n.Publish(PublishRequest{ID: v.ID, Target: n.target("t"), ReaderOnly: true}))
	testenv.Write(t, n.target("t/file"), "x")
}

func TestTargetsThatAreNotOursAreLeftAlone(t *testing.T) {
	testenv.NeedRoot(t)
	n := startNode(t)
	v := n.create("v")
	testenv.Write(t, n.target("full/keep"), "precious")
	testenv.Must(t, errors.Join(os.Mkdir(n.target("empty"), 0o755), os.Mkdir(n.target("mounted"), 0o755),
		os.Symlink(n.target("empty"), n.target("link")), unix.Mount(n.target("full"), n.target("mounted"),
			"", unix.MS_BIND, "")))
	for _, name := range []string{"full", "full/keep", "link", "mounted", "no/parent"} {
		if n.Publish(PublishRequest{ID: v.ID, Target: n.target(name)}) == nil {
			t.Errorf("published at %s", name)
		}
	}
	for _, name := range []string{"full", "full/keep", "link", "mounted", "empty"} {
		for _, id := range []volume.ID{v.ID, "../unknown"} {
			_ = n.Unpublish(id, n.target(name))
		}
	}
	testenv.WantFile(t, n.target("mounted/keep"), "precious")
	testenv.Must(t, testenv.Holds(n.base, "disk", "empty", "full", "link", "mounted", "state"))
}

func TestPodsCanEndWithoutTheRecordOrWithoutTheState(t *testing.T) {
	for _, lost := range []string{"disk/.localpath/volumes/v.json", "disk/v", "state"} {
		n := startNode(t)
		v := n.create("v")
		target := n.mount(v, "t")
		n.stop()
		testenv.Must(t, os.RemoveAll(n.target(lost)))
		n.restart()
		testenv.Must(t, errors.Join(n.Unpublish(v.ID, target), testenv.Holds(n.base, "disk", "state")))
	}
}

func TestStatsAreTheVolumesOwn(t *testing.T) {
	n := startNode(t)
	quiet, busy := n.create("quiet"), n.create("busy")
	quietAt, busyAt := n.mount(quiet, "quiet"), n.mount(busy, "busy")
	n.stop() // a scan of half of it would have to be paid for before the next
	testenv.Write(t, busyAt+"/big", string(make([]byte, 3<<20)))
	for i := range catalog.LargeEntries + 512 {
		testenv.Must(t, os.Link(busyAt+"/big", fmt.Sprint(busyAt, "/link", i)))
	}
	n.restart()
	testenv.Eventually(t, func() error {
		usage, err := n.Stats(busy.ID, busyAt)
		if usage.Bytes.Used>>20 != 3 || usage.Bytes.Total != 1<<20 || usage.Bytes.Available != 0 ||
			usage.Inodes.Used != 3 {
			return fmt.Errorf("usage is %+v: %w", usage, err)
		}
		return err
	})
	n.restart()
	if usage, err := n.Stats(busy.ID, busyAt); usage.Bytes.Used>>20 != 3 && !errors.Is(err, volume.ErrOffline) {
		t.Errorf("after a restart the usage is %+v: %v", usage, err)
	}
	if usage, err := n.Stats(quiet.ID, quietAt); err != nil || usage.Bytes.Used == 0 || usage.Bytes.Used > 64<<10 {
		t.Errorf("the neighbour's usage is %+v: %v", usage, err)
	}
	_, err := n.Stats(quiet.ID, busyAt)
	wantError(t, err, volume.ErrNotFound)
}

func TestANoteThatAPowerCutBringsBackDoesNoHarm(t *testing.T) {
	n := startNode(t)
	v, notes, saved := n.create("v"), n.options.StateDir+"/mounts", n.target("saved")
	gone, reused := n.mount(v, "gone"), n.mount(v, "reused")
	testenv.Must(t, os.CopyFS(saved, os.DirFS(notes)))
	testenv.Must(t, errors.Join(n.Unpublish(v.ID, gone), n.Unpublish(v.ID, reused)))
	n.stop()
	testenv.Must(t, errors.Join(os.CopyFS(notes, os.DirFS(saved)), os.Mkdir(reused, 0o755)))
	n.restart()

	testenv.Must(t, unix.Mount("tmpfs", reused, "tmpfs", 0, ""))
	wantError(t, n.Unpublish(v.ID, reused), volume.ErrNotFound)
	testenv.Must(t, errors.Join(unix.Unmount(reused, 0), n.Unpublish(v.ID, reused), testenv.Holds(notes)))
}
