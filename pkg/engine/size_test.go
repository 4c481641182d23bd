package engine

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

const mebibyte = 1 << 20

var hard = []string{"sizeLimit", "hard"}

func (n *node) tryBlock(name string, size int64) (Volume, error) {
	request := n.request(name, size)
	request.Class, _ = request.Class.WithAccess(true, "")
	return n.Create(n.t.Context(), request)
}

func (n *node) hardCapacity() Capacity { return n.Capacity(volume.Class{Hard: true}) }

func (n *node) wantNoImages() {
	n.t.Helper()
	n.wantOnly()
	testenv.Must(n.t, testenv.Holds(n.disk+"/.localpath/images"))
	testenv.Eventually(n.t, func() error { return testenv.NoLoops(n.t, n.disk) })
	if reserved := n.Disks()[0].Reserved; reserved != 0 {
		n.t.Errorf("%d bytes are still reserved", reserved)
	}
}

// raceForRoom has many claims race over two paths of one filesystem, and wants exactly those that fit to win.
func raceForRoom(t *testing.T, filesystem string, class []string) {
	n := newNode(t, filesystem+"/a", filesystem+"/b")
	n.options.KeepFreePercent = new(int64(15))
	n.restart()
	capacity := n.hardCapacity()
	if capacity.Available != capacity.Largest {
		t.Errorf("one filesystem is counted twice: %+v", capacity)
	}
	var made atomic.Int32
	var callers sync.WaitGroup
	for i := range 12 {
		callers.Go(func() {
			_, err := n.tryCreate(fmt.Sprint("v", i), capacity.Largest*2/9,
				append([]string{"nodePath", n.disks[i%2]}, class...)...)
			if err == nil {
				made.Add(1)
			} else if !errors.Is(err, volume.ErrNoSpace) {
				t.Error(err)
			}
		})
	}
	callers.Wait()
	n.restart()
	left := n.hardCapacity().Largest
	if made.Load() != 4 || left > capacity.Largest/8 {
		t.Fatalf("%d volumes were made, want 4; room for %d is left", made.Load(), left)
	}
	_, err := n.tryCreate("last", left, class...)
	testenv.Must(t, err)
	if d := n.Disks()[0]; d.Free < d.Size*14/100 {
		t.Errorf("only %d of %d bytes are free", d.Free, d.Size)
	}
	_, err = n.tryCreate("soft", 500<<30)
	testenv.Must(t, err)
	for _, v := range n.List() {
		testenv.Must(t, n.Delete(v.ID))
	}
	testenv.Eventually(t, func() error {
		if now := n.hardCapacity().Largest; now < capacity.Largest-2*mebibyte {
			return fmt.Errorf("room for %d is back, of %d", now, capacity.Largest)
		}
		return nil
	})
}

func TestRacingImagesTakeExactlyWhatFits(t *testing.T) {
	raceForRoom(t, testenv.NewFilesystem(t, "ext4", 512*mebibyte).Path, hard)
}

func TestAVolumeGoesToTheDiskWithMostRoom(t *testing.T) {
	n := startNode(t, testenv.NewFilesystem(t, "ext4", 128*mebibyte).Path,
		testenv.NewFilesystem(t, "ext4", 128*mebibyte).Path)
	capacity := n.hardCapacity()
	first, firstErr := n.tryCreate("first", capacity.Largest*6/10, hard...)
	second, secondErr := n.tryCreate("second", capacity.Largest*6/10, hard...)
	testenv.Must(t, errors.Join(firstErr, secondErr))
	if first.Disk == second.Disk || capacity.Available != 2*capacity.Largest {
		t.Errorf("they went to %s and %s, with %+v", first.Disk, second.Disk, capacity)
	}
	_, err := n.tryCreate("third", capacity.Largest*6/10, hard...)
	wantError(t, err, volume.ErrNoSpace, first.Disk, second.Disk, "has room for")
}

func TestSizesAndBackendsThatCannotBe(t *testing.T) {
	n := startNode(t, testenv.NewFilesystem(t, "ext4", 512*mebibyte).Path+"/disk")
	_, err := n.tryCreate("v", 1, "sizeLimit", "hard", "backend", "quota")
	wantError(t, err, volume.ErrNoSpace, "prjquota")
	_, err = n.tryCreate("v", 1<<63-1, hard...)
	wantError(t, err, volume.ErrNoSpace)
	request := n.request("v", mebibyte, "sizeLimit", "hard", "fstype", "xfs")
	request.Size.Limit = 2 * mebibyte
	_, err = n.Create(t.Context(), request)
	wantError(t, err, volume.ErrOutOfRange, "240Mi")
	n.wantNoImages()
	request.Size.Limit = 0
	if v, err := n.Create(t.Context(), request); err != nil || v.Size != 240*mebibyte {
		t.Errorf("got %+v, %v", v.Volume, err)
	}
}

func TestGrowthThatDoesNotFitLeavesTheVolumeAsItWas(t *testing.T) {
	n := startNode(t, testenv.NewFilesystem(t, "ext4", 1<<30).Path)
	v, err := n.tryCreate("v", 240*mebibyte, "sizeLimit", "hard", "fstype", "xfs")
	testenv.Must(t, err)
	target := n.mount(v, "t")
	testenv.Write(t, target+"/data", "kept")
	wantError(t, n.CheckGrowth(v.ID, 2<<30), volume.ErrNoSpace, "lower the claim's request")
	_, err = n.Grow(v.ID, target, SizeRange{Required: 2 << 30})
	wantError(t, err, volume.ErrRefused, "keeps its size")
	testenv.Must(t, n.Unpublish(v.ID, target))
	testenv.WantFile(t, n.mount(v, "t")+"/data", "kept")

	for _, step := range [][2]int64{{512 * mebibyte, 512 * mebibyte}, {300 * mebibyte, 512 * mebibyte}} {
		size, err := n.Grow(v.ID, target, SizeRange{Required: step[0]})
		n.restart()
		if usage, statsErr := n.Stats(v.ID, target); size != step[1] || usage.Bytes.Total != step[1] {
			t.Errorf("asked for %d, got %d with %+v: %v", step[0], size, usage, errors.Join(err, statsErr))
		}
	}
}

func TestTinyGrowthAlwaysSucceeds(t *testing.T) {
	n := newNode(t, testenv.NewFilesystem(t, "ext4", 128*mebibyte).Path)
	n.options.KeepFreePercent = new(int64(15))
	n.restart()
	v, err := n.tryCreate("v", n.hardCapacity().Largest, hard...)
	testenv.Must(t, errors.Join(err, n.CheckGrowth(v.ID, v.Size+mebibyte)))
	if size, err := n.Grow(v.ID, n.mount(v, "t"), SizeRange{Required: v.Size + mebibyte}); size != v.Size+mebibyte {
		t.Errorf("got %d, %v", size, err)
	}
}

func TestAnImageSurvivesAFaultAtEveryStepOfItsLife(t *testing.T) {
	testenv.NeedRoot(t)
	atEveryStep(t, func(n *node, during func(func())) {
		var v Volume
		create := func() (err error) { v, err = n.tryCreate("v", 8*mebibyte, hard...); return err }
		publish := func() error { return n.Publish(PublishRequest{ID: v.ID, Target: n.target("t")}) }
		during(func() {
			if create() == nil {
				_ = publish()
			}
		})
		testenv.Eventually(n.t, create)
		testenv.Must(n.t, errors.Join(publish(), testenv.Holds(n.target("t")), n.Unpublish(v.ID, n.target("t")),
			n.Delete(v.ID)))
		n.wantNoImages()
	})
}

func TestGrowthSurvivesAFaultAtEveryStep(t *testing.T) {
	testenv.NeedRoot(t)
	atEveryStep(t, func(n *node, during func(func())) {
		v, err := n.tryCreate("v", 240*mebibyte, "sizeLimit", "hard", "fstype", "xfs")
		testenv.Must(n.t, err)
		target := n.mount(v, "t")
		testenv.Write(n.t, target+"/data", "kept")
		during(func() { _, err = n.Grow(v.ID, target, SizeRange{Required: 400 * mebibyte}) })
		if err != nil {
			wantError(n.t, err, volume.ErrRefused)
		}
		// The user lowers the request, which must shrink nothing.
		size, err := n.Grow(v.ID, target, SizeRange{Required: 300 * mebibyte})
		testenv.Must(n.t, errors.Join(err, n.Unpublish(v.ID, target)))
		testenv.WantFile(n.t, n.mount(v, "t")+"/data", "kept")
		if space, _ := linux.SpaceAt(target); size < 300*mebibyte || space.Total < size ||
			n.Disks()[0].Reserved != size+64*mebibyte {
			n.t.Errorf("its size is %d, df shows %d and %d is reserved", size, space.Total, n.Disks()[0].Reserved)
		}
		testenv.Must(n.t, errors.Join(n.Unpublish(v.ID, target), n.Delete(v.ID)))
		n.wantNoImages()
	})
}

func TestARawDeviceStaysAttachedForExactlyAsLongAsItIsBound(t *testing.T) {
	testenv.NeedRoot(t)
	n := startNode(t)
	v, err := n.tryBlock("v", 8*mebibyte)
	testenv.Must(t, err)
	first := PublishRequest{ID: v.ID, Target: n.target("first"), Block: true}
	second := PublishRequest{ID: v.ID, Target: n.target("second"), Block: true}
	wantError(t, n.Publish(PublishRequest{ID: v.ID, Target: first.Target}), volume.ErrInvalid, "volumeMode: Block")
	testenv.Must(t, errors.Join(n.Publish(first), n.Publish(second), n.Publish(second),
		os.WriteFile(first.Target, []byte("kept"), 0)))
	wantError(t, n.Publish(PublishRequest{ID: v.ID, Target: n.target("reader"), Block: true, ReaderOnly: true}),
		volume.ErrRefused, "read-only")
	n.restart()
	testenv.Must(t, n.Unpublish(v.ID, first.Target))
	wantError(t, n.Delete(v.ID), volume.ErrRefused, second.Target)
	if start := testenv.Run(t, "head", "-c4", second.Target); start != "kept" {
		t.Errorf("the device starts with %q", start)
	}

	// As if the driver had been killed between the unmount and the detach.
	testenv.Must(t, unix.Unmount(second.Target, 0))
	n.restart()
	testenv.Must(t, errors.Join(testenv.NoLoops(t, n.disk), n.Unpublish(v.ID, second.Target),
		testenv.Holds(n.base, "disk", "state"), n.Delete(v.ID)))
	n.wantNoImages()
}

func TestADiskIsNotTakenFromARunningNodeWhoseDriverRestarts(t *testing.T) {
	first := startNode(t)
	v := first.create("v")
	first.stop()
	second := newNode(t, first.disk)
	second.options.Node, second.options.NodeRunning = "node2", func(name string) bool { return name == "node1" }
	second.restart()
	wantError(t, second.Disks()[0].Offline, volume.ErrOffline, "a folder for each node", "accept-disk")
	testenv.Must(t, second.AcceptDisk(second.disk))
	second.wantIntact(v)
}

func TestAnImageMayTakeMostOfAnXFSDisk(t *testing.T) {
	n := startNode(t, testenv.NewFilesystem(t, "xfs", 1<<30).Path)
	v, err := n.tryCreate("v", n.hardCapacity().Largest*7/10, "sizeLimit", "hard", "fstype", "xfs")
	testenv.Must(t, err)
	_, err = n.Grow(v.ID, n.mount(v, "t"), SizeRange{Required: v.Size + 100*mebibyte})
	testenv.Must(t, err)
}

func TestADiskThatCannotHoldImagesSendsTheClaimElsewhere(t *testing.T) {
	n := startNode(t, testenv.NewFilesystem(t, "ext3", 64*mebibyte).Path+"/disk")
	_, err := n.tryCreate("v", 8*mebibyte, hard...)
	wantError(t, err, volume.ErrNoSpace, "cannot hold ext4 images")
	if capacity := n.hardCapacity(); capacity != (Capacity{}) {
		t.Errorf("it still offers %+v", capacity)
	}
	n.wantNoImages()
	n.create("soft")
}

func TestMoreIsKeptFreeOnTheFilesystemThatTheKubeletWatches(t *testing.T) {
	system, other := testenv.NewFilesystem(t, "ext4", 256*mebibyte), testenv.NewFilesystem(t, "ext4", 256*mebibyte)
	testenv.Must(t, errors.Join(os.Mkdir(system.Path+"/mnt", 0o755),
		unix.Mount(other.Path, system.Path+"/mnt", "", unix.MS_BIND, "")))
	n := newNode(t, "/mnt/disk", "/var/lib/localpath")
	n.options.HostRoot = system.Path
	n.restart()
	for i, want := range []int64{10, 16} {
		if d := n.Disks()[i]; d.Free-d.Room != d.Size/100*want {
			t.Errorf("%+v does not keep %d%% free", d, want)
		}
	}
}

func TestRefusalsNameWhatIsKeptFree(t *testing.T) {
	disk := testenv.NewFilesystem(t, "ext4", 128*mebibyte).Path
	n := newNode(t, disk)
	n.options.KeepFreePercent = new(int64(50))
	n.restart()
	v := n.holding("v", kind{size: 8 * mebibyte, block: true}, "old")
	testenv.Write(t, disk+"/other", strings.Repeat("x", 64*mebibyte))

	d := n.Disks()[0]
	if d.Room != 0 || d.Free < 16*mebibyte || d.KeptFree != d.Size/100*50 {
		t.Fatalf("the disk is %+v", d)
	}
	_, created := n.tryBlock("new", v.Size)
	_, replaced := n.tryReplace(fromBackup(v, "new"))
	for _, err := range []error{created, replaced, n.CheckGrowth(v.ID, 2*v.Size)} {
		wantError(t, err, volume.ErrNoSpace, "leave "+volume.FormatBytes(d.KeptFree), "--keep-free-percent")
	}
	if offers, err := n.CapacityByDisk(volume.Class{}, ""); err != nil || offers[0].KeptFree != 0 {
		t.Errorf("soft volumes are offered %+v: %v", offers, err)
	}
}
