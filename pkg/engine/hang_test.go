package engine

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

// newHangingFilesystem mounts a FUSE filesystem that answers nothing from hang until resume.
func newHangingFilesystem(t *testing.T) (path string, hang, resume func()) {
	testenv.NeedProgram(t, "bindfs")
	behind, path := testenv.NewFilesystem(t, "ext4", 512*mebibyte).Path, testenv.TempDir(t)
	server := exec.CommandContext(context.Background(), "bindfs", "-f", "-o", "attr_timeout=0,entry_timeout=0",
		behind, path)
	testenv.Must(t, server.Start())
	t.Cleanup(func() { _, _ = server.Process.Kill(), server.Wait() })
	testenv.Eventually(t, func() error {
		if len(testenv.MountsBelow(t, path)) == 0 {
			return errors.New("bindfs has not mounted")
		}
		return nil
	})
	signal := func(s syscall.Signal) func() { return func() { testenv.Must(t, server.Process.Signal(s)) } }
	return path, signal(syscall.SIGSTOP), signal(syscall.SIGCONT)
}

// wantServedBeside takes volumes through their life on the second disk, while the first hangs.
func (n *node) wantServedBeside(hung string) {
	n.t.Helper()
	soft := n.create("soft")
	raw, err := n.tryBlock("raw", 8*mebibyte)
	testenv.Must(n.t, err)
	if soft.Disk == hung || raw.Disk == hung || n.hardCapacity().Largest == 0 {
		n.t.Fatalf("they went to %s and %s, and left %+v", soft.Disk, raw.Disk, n.hardCapacity())
	}
	for _, d := range n.Disks() {
		if d.Path == hung {
			wantError(n.t, d.Offline, volume.ErrOffline, "does not answer")
		} else {
			testenv.Must(n.t, d.Offline)
		}
	}
	testenv.Must(n.t, n.ReserveGrowth(raw.ID, 16*mebibyte))
	testenv.Eventually(n.t, func() error {
		if listed := n.List(); len(listed) != 2 || listed[0].UsedBytes == 0 || listed[1].UsedBytes == 0 {
			return errors.New("the volumes are not both listed and measured")
		}
		return nil
	})
	snapshot := n.snapshotOf(soft, "snapshot")
	testenv.Must(n.t, errors.Join(n.Unpublish(soft.ID, n.mount(soft, "t")), n.Delete(soft.ID), n.Delete(raw.ID),
		n.DeleteSnapshot(snapshot.ID)))
}

func (n *node) waitIntact(v Volume) {
	n.t.Helper()
	testenv.Eventually(n.t, func() error { return n.CheckMountable(v.ID) })
	n.wantIntact(v)
}

func TestAHungDiskHoldsUpNothingOnAnother(t *testing.T) {
	t.Parallel()
	for name, atStart := range map[string]bool{"while it runs": false, "at the start": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			path, hang, resume := newHangingFilesystem(t)
			n := startNode(t, path+"/disk", testenv.NewFilesystem(t, "ext4", 128*mebibyte).Path+"/disk")
			defer resume()
			v := n.create("v", "nodePath", n.disk)
			if atStart {
				n.stop()
			}
			if hang(); atStart {
				n.restart()
			}
			n.wantServedBeside(n.disk)
			wantError(t, n.Delete(v.ID), volume.ErrOffline, "does not answer")
			_, err := n.tryCreate("v", mebibyte, "nodePath", n.disk)
			wantError(t, err, volume.ErrOffline)
			resume()
			n.waitIntact(v)
		})
	}
}

func TestAFrozenDiskGetsNoNewVolume(t *testing.T) {
	t.Parallel()
	testenv.NeedProgram(t, "fsfreeze")
	frozen := testenv.NewFilesystem(t, "ext4", 512*mebibyte).Path
	n := startNode(t, frozen+"/disk", testenv.NewFilesystem(t, "ext4", 128*mebibyte).Path+"/disk")
	v := n.create("v")
	testenv.Run(t, "fsfreeze", "--freeze", frozen)
	thaw := sync.OnceFunc(func() { testenv.Run(t, "fsfreeze", "--unfreeze", frozen) })
	defer thaw()
	n.wantServedBeside(n.disk)
	thaw()
	n.waitIntact(v)
}

// A dead device fails no look-up that the cache can answer, so the first creation finds it out.
func TestADiskWhoseWritesHangGetsNoMoreVolumes(t *testing.T) {
	t.Parallel()
	n := newNode(t, testenv.NewFilesystem(t, "ext4", 512*mebibyte).Path,
		testenv.NewFilesystem(t, "ext4", 128*mebibyte).Path)
	resume := make(chan struct{})
	n.options.hook = func(op, path string) error {
		if op == "sync" && strings.HasPrefix(path, n.disk+"/.localpath/tmp/") {
			<-resume
		}
		return nil
	}
	n.restart()
	var first sync.WaitGroup
	defer first.Wait()
	defer close(resume)
	first.Go(func() { _, _ = n.tryCreate("first", 8*mebibyte, hard...) })
	testenv.Eventually(t, func() error {
		if !slices.ContainsFunc(n.Disks(), func(d Disk) bool { return d.Offline != nil }) {
			return errors.New("the disk is not offline")
		}
		return nil
	})
	_, err := n.tryCreate("second", 8*mebibyte, hard...)
	testenv.Must(t, err)
	_, err = n.tryCreate("too-large-for-the-other", 200*mebibyte, hard...)
	wantError(t, err, volume.ErrNoSpace, "does not answer")
}

// slowCluster answers who owns a path only once it is told to.
type slowCluster struct {
	owners
	asked, answer chan struct{}
}

func (c slowCluster) Owner(context.Context, string, *volume.Volume) (string, error) {
	close(c.asked)
	<-c.answer
	return "", nil
}

func TestASlowClusterHoldsUpOnlyTheCreationThatAsksIt(t *testing.T) {
	n := newNode(t, testenv.NewFilesystem(t, "ext4", 128*mebibyte).Path+"/disk")
	cluster := slowCluster{asked: make(chan struct{}), answer: make(chan struct{})}
	n.options.Cluster = cluster
	n.restart()
	n.wantOthersToPass(cluster, nil)
}

func (n *node) wantOthersToPass(cluster slowCluster, class []string) {
	testenv.Must(n.t, os.Mkdir(n.disk+"/foreign", 0o755))
	var slow sync.WaitGroup
	defer slow.Wait()
	defer close(cluster.answer)
	slow.Go(func() {
		if _, err := n.tryCreate("slow", 8*mebibyte, at("foreign/slow", class...)...); err != nil {
			n.t.Error(err)
		}
	})
	<-cluster.asked
	_, err := n.tryCreate("too-large", 1<<40, hard...) // which waits for all that are allocating
	wantError(n.t, err, volume.ErrNoSpace)
	_, err = n.tryCreate("hard", 8*mebibyte, hard...)
	testenv.Must(n.t, err)
	n.create("soft")
}

func TestARetryAfterARestartWaitsForTheDiskThatHasTheVolume(t *testing.T) {
	base := testenv.TempDir(t)
	n := startNode(t, base+"/a", base+"/b")
	v := n.create("v")
	n.stop()
	testenv.Must(t, os.Rename(v.Disk, base+"/away"))
	n.restart()
	_, err := n.tryCreate("v", mebibyte)
	wantError(t, err, volume.ErrOffline, v.Disk)
	n.create("another")
	testenv.Must(t, os.Rename(base+"/away", v.Disk))
	if again, err := n.tryCreate("v", mebibyte); err != nil || again.ID != v.ID {
		t.Fatalf("got %+v, %v", again.Volume, err)
	}
	testenv.Must(t, n.Delete(v.ID))
	if marked, err := n.state.IsNew(v.ID); marked || err != nil {
		t.Errorf("the state folder still has its mark: %v", err)
	}
}
