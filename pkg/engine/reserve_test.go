package engine

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/disk"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

// raceOfNodes has three nodes on one filesystem all find room for half of it, before any of them takes that.
func raceOfNodes(t *testing.T, filesystem string, class []string) {
	var checked, callers sync.WaitGroup
	nodes := make([]*node, 3)
	for i := range nodes {
		nodes[i] = newNode(t, fmt.Sprint(filesystem, "/node", i))
		checked.Add(1)
		meet := sync.OnceFunc(func() { checked.Done(); checked.Wait() })
		nodes[i].options.hook = func(_, path string) error {
			if strings.Contains(path, "/.localpath/tmp/") {
				meet()
			}
			return nil
		}
		nodes[i].restart()
	}
	half := nodes[0].Disks()[0].Size / 2
	create := func(n *node) {
		if _, err := n.tryCreate("v", half, class...); err != nil && !errors.Is(err, volume.ErrNoSpace) &&
			!disk.IsFull(err) {
			t.Error(err)
		}
	}
	for _, n := range nodes {
		callers.Go(func() { create(n) })
	}
	callers.Wait()
	// All may have lost. Kubernetes then tries again.
	testenv.Eventually(t, func() error {
		made := 0
		for _, n := range nodes {
			create(n)
			made += len(n.List())
		}
		if made > 1 {
			t.Fatalf("%d volumes have half of the filesystem each", made)
		} else if made == 0 {
			return errors.New("no volume was made")
		}
		return nil
	})
}

func TestNodesOnOneFilesystemDoNotPromiseItsRoomTwice(t *testing.T) {
	raceOfNodes(t, testenv.NewFilesystem(t, "ext4", 256*mebibyte).Path, hard)
}

func TestOfTwoIdleVolumesThatGrowIntoRoomForOneOnlyOneDoes(t *testing.T) {
	filesystem := testenv.NewFilesystem(t, "xfs", 1<<30).Path
	n := startNode(t, filesystem+"/disk")
	for _, name := range []string{"one", "two"} {
		_, err := n.tryCreate(name, 240*mebibyte, "sizeLimit", "hard", "fstype", "xfs")
		testenv.Must(t, err)
	}
	volumes, size := n.List(), 240*mebibyte+n.hardCapacity().Largest*2/3/mebibyte*mebibyte
	results := make([]error, 2)
	var callers sync.WaitGroup
	for i, v := range volumes {
		callers.Go(func() { results[i] = n.ReserveGrowth(v.ID, size) })
	}
	callers.Wait()
	winner := 0
	if results[0] != nil {
		winner = 1
	}
	testenv.Must(t, results[winner])
	wantError(t, results[1-winner], volume.ErrNoSpace, "lower the claim's request")

	n.restart()
	testenv.Fill(t, filesystem)
	v, target := volumes[winner], n.mount(volumes[winner], "t")
	if grown, err := n.Grow(v.ID, target, SizeRange{Required: size}); grown != size || err != nil {
		t.Fatalf("on a full disk it grew to %d, not %d: %v", grown, size, err)
	}
	if usage, err := n.Stats(v.ID, target); usage.Bytes.Total != size {
		t.Errorf("df shows %+v, not %d: %v", usage.Bytes, size, err)
	}
}

func (n *node) waitUnreserved(v Volume, phrase string) {
	n.t.Helper()
	testenv.Eventually(n.t, func() error {
		now, err := n.Get(v.ID)
		if !strings.Contains(now.Unreserved, phrase) || (phrase == "" && now.Unreserved != "") {
			return fmt.Errorf("its condition is %q, want %q", now.Unreserved, phrase)
		}
		return err
	})
}

func TestAnImageWhoseHolesCannotBeFilledSaysSo(t *testing.T) {
	t.Parallel()
	filesystem := testenv.NewFilesystem(t, "ext4", 64*mebibyte).Path
	n := startNode(t, filesystem+"/disk")
	v, err := n.tryBlock("v", 16*mebibyte)
	testenv.Must(t, errors.Join(err, os.Mkdir(filesystem+"/filler", 0o700)))
	n.stop()
	file, err := os.OpenFile(v.HostPath(), os.O_RDWR, 0)
	testenv.Must(t, err)
	defer file.Close()
	testenv.Must(t, unix.Fallocate(int(file.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 0, 8*mebibyte))
	testenv.Must(t, file.Sync())
	testenv.Fill(t, filesystem+"/filler")
	n.restart()
	n.waitUnreserved(v, "no longer reserved")
	testenv.Must(t, os.RemoveAll(filesystem+"/filler"))
	n.waitUnreserved(v, "")
}

// A record is made to say that the disk once had quotas, so this runs on any kernel.
func TestAQuotaVolumeIsNotMountedWithoutQuotas(t *testing.T) {
	n := startNode(t, testenv.NewFilesystem(t, "ext4", 64*mebibyte).Path+"/disk")
	v := n.create("v")
	n.stop()
	n.editRecord("v", `"dir"`, `"quota", "project": 16777216`)
	n.restart()
	wantError(t, n.Publish(PublishRequest{ID: v.ID, Target: n.target("t")}), volume.ErrRefused, "prjquota")
	n.waitUnreserved(v, "prjquota")
	clone, err := n.tryCopy("clone", v, 0, hard...) // a way out for its data
	testenv.Must(t, err)
	n.wantContent(clone, "v")
}

func TestASnapshotAsksForNoMoreThanItsSourcesClaim(t *testing.T) {
	n := startNode(t, testenv.NewFilesystem(t, "ext4", 512*mebibyte).Path+"/disk")
	for _, size := range []int64{5 * mebibyte, 8 * mebibyte, 50_000_000} {
		source, err := n.tryCreate("source", size, hard...)
		testenv.Must(t, err)
		clone, err := n.tryCopy("clone", source, size)
		testenv.Must(t, err)
		for _, v := range []Volume{source, clone} {
			if got := n.snapshotOf(v, v.Name).RestoreSize(); got != size {
				t.Errorf("the snapshot of %s asks for %d, not %d", v.Name, got, size)
			}
		}
		n.deleteAll()
	}
	v, err := n.tryBlock("v", 1000)
	testenv.Must(t, errors.Join(err, n.ReserveGrowth(v.ID, 4*mebibyte)))
	if got := n.snapshotOf(v, "grown").RestoreSize(); got != 4*mebibyte {
		t.Errorf("the snapshot of a grown volume asks for %d", got)
	}
}
