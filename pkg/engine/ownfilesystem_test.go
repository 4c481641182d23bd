package engine

import (
	"context"
	"errors"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func TestAnAdoptedDirectoryThatIsItsOwnFilesystem(t *testing.T) {
	own := testenv.NewFilesystem(t, "ext4", 16<<20)
	testenv.Write(t, own.Path+"/data", "on the filesystem")
	n := startNode(t)
	a := n.adoptable()
	testenv.Must(t, unix.Mount(own.Path, a.Path, "", unix.MS_BIND, ""))
	v, err := n.Adopt(a)
	testenv.Must(t, err)
	n.restart()
	testenv.WantFile(t, n.snapshotOf(v, "s").HostPath()+"/data", "on the filesystem")
	target := n.mount(v, "t")
	testenv.WantFile(t, target+"/data", "on the filesystem")
	if usage, err := n.Stats(v.ID, target); err != nil || usage.Inodes.Used < 2 {
		t.Errorf("the usage is %+v: %v", usage, err)
	}
	wantError(t, n.Delete(v.ID), volume.ErrRefused, target)
	testenv.Must(t, n.Unpublish(v.ID, target))

	// As after a boot that did not mount it.
	testenv.Must(t, unix.Unmount(a.Path, 0))
	wantError(t, n.Publish(PublishRequest{ID: v.ID, Target: target}), volume.ErrNotFound, "mount it")
	testenv.Must(t, unix.Mount(own.Path, a.Path, "", unix.MS_BIND, ""))

	testenv.Must(t, n.Delete(v.ID))
	_, err = n.Get(v.ID)
	wantError(t, err, volume.ErrNotFound)
	testenv.WantFile(t, a.Path+"/data", "on the filesystem")
}

func TestADirectoryThatIsABindOfTheHostsMountMoves(t *testing.T) {
	own := testenv.NewFilesystem(t, "ext4", 16<<20)
	testenv.Write(t, own.Path+"/data", "on the filesystem")
	from, to := startApart(t), startApart(t)
	a := AdoptRequest{Name: "v", Path: from.disk + "/theirs"}
	testenv.Must(t, errors.Join(os.Mkdir(a.Path, 0o755), unix.Mount(own.Path, a.Path, "", unix.MS_BIND, "")))
	t.Cleanup(func() { _ = unix.Unmount(a.Path, unix.MNT_DETACH) })
	v, err := from.Adopt(a)
	testenv.Must(t, errors.Join(err, from.Fence(v.ID)))
	arriving, err := to.expect(v)
	testenv.Must(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	testenv.Must(t, watchedTransfer(ctx, from, to, v, arriving, MoveWatcher{Holder: func(holder string) {
		if holder != "" {
			t.Error(holder)
			cancel()
		}
	}}))
	testenv.WantFile(t, arriving.HostPath()+"/data", "on the filesystem")
}
