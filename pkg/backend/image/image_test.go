package image

import (
	"errors"
	"os"
	"os/exec"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/backend/backendtest"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func subject(t *testing.T, like volume.Volume, diskBytes int64) backendtest.Subject {
	like.Backend = volume.Image
	return backendtest.Subject{Backend: Backend{}, Like: like, Disk: testenv.NewFilesystem(t, "ext4", diskBytes).Path}
}

func wantAllocated(t *testing.T, v *backendtest.Volume) {
	t.Helper()
	if file, err := v.Parent.Stat(v.Name); err != nil || file.Allocated < file.Size {
		t.Errorf("%d of its %d bytes are allocated: %v", file.Allocated, file.Size, err)
	}
}

func TestBackend(t *testing.T) {
	for name, like := range map[string]volume.Volume{
		"ext4": {Size: 48 << 20}, "xfs": {
			Size: xfs.limits.MinSize, FSType: "xfs",
		}, "block": {Size: 16 << 20, Block: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			backendtest.Run(t, subject(t, like, 2<<30))
		})
	}
}

func TestAtLeast93PercentIsUsable(t *testing.T) {
	s := subject(t, volume.Volume{}, 12<<30)
	for _, s.Like.FSType = range []string{"ext4", "xfs"} {
		for _, s.Like.Size = range []int64{1 << 30, 1<<30 + 1, 1100 << 20, 2 << 30, 10 << 30} {
			t.Run(s.Like.FSType+" "+volume.FormatBytes(s.Like.Size), func(t *testing.T) {
				v := s.New(t)
				if space, err := linux.SpaceAt(v.Mount(0)); space.Available < s.Like.Size*93/100 ||
					space.Total > s.Like.Size+blockBytes {
					t.Errorf("df shows %+v: %v", space, err)
				}
				wantAllocated(t, v)
			})
		}
	}
}

func TestTheSmallestVolumesWork(t *testing.T) {
	s := subject(t, volume.Volume{}, 512<<20)
	for _, f := range []format{ext4, xfs} {
		s.Like.FSType, s.Like.Size = f.name, f.limits.MinSize
		testenv.Write(t, s.New(t).Mount(0)+"/file", strings.Repeat("x", 1<<20))
	}
}

func TestItsSpaceIsKeptThroughATrimAndAFullDisk(t *testing.T) {
	testenv.NeedProgram(t, "fstrim")
	s := subject(t, volume.Volume{Size: 64 << 20}, 128<<20)
	v := s.New(t)
	target := v.Mount(0)
	_ = exec.CommandContext(t.Context(), "fstrim", target).Run() // refused, or without effect
	wantAllocated(t, v)
	before, err := linux.SpaceAt(target)
	testenv.Must(t, err)
	testenv.Fill(t, s.Disk)
	testenv.Write(t, target+"/last", "synced")
	if written := testenv.Fill(t, target); written < before.Available-1<<20 {
		t.Errorf("%d of %d bytes were written", written, before.Available)
	}
	v.Unmount(target)
	testenv.Run(t, "e2fsck", "-p", v.Path())
	testenv.WantFile(t, v.Mount(0)+"/last", "synced")
}

func TestHolesPunchedThroughARawDeviceAreTakenBack(t *testing.T) {
	v := subject(t, volume.Volume{Size: 16 << 20, Block: true}, 64<<20).New(t)
	device, err := os.OpenFile(v.Mount(0), os.O_RDWR, 0)
	testenv.Must(t, err)
	_ = unix.Fallocate(int(device.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 0, 8<<20)
	_, err = Backend{}.Measure(v.Data, nil)
	testenv.Must(t, errors.Join(err, device.Close()))
	wantAllocated(t, v)
}

func TestADamagedImageIsNeverFormattedAgain(t *testing.T) {
	v := subject(t, volume.Volume{Size: 16 << 20}, 64<<20).New(t)
	file, err := os.OpenFile(v.Path(), os.O_WRONLY, 0)
	testenv.Must(t, err)
	_, err = file.Write(make([]byte, blockBytes))
	testenv.Must(t, errors.Join(err, file.Close()))
	before := testenv.Run(t, "sha256sum", v.Path())
	if err := (Backend{}).Mount(v.Data, testenv.TempDir(t), 0); err == nil || !strings.Contains(err.Error(), "fsck") {
		t.Errorf("got %v", err)
	}
	if testenv.Run(t, "sha256sum", v.Path()) != before {
		t.Error("the image was changed")
	}
	testenv.Eventually(t, func() error { return testenv.NoLoops(t, v.Path()) })
}

func TestADeviceIsKnownByItsFileAndNotByItsName(t *testing.T) {
	v := subject(t, volume.Volume{Size: 16 << 20}, 64<<20).New(t)
	twin := v.Data
	var err error
	twin.Parent, err = linux.OpenDir(testenv.TempDir(t), nil)
	testenv.Must(t, err)
	defer twin.Parent.Close()
	testenv.Run(t, "cp", v.Path(), twin.Parent.Path(twin.Name))
	testenv.Write(t, v.Mount(0)+"/file", "only in the first")
	target := testenv.TempDir(t)
	testenv.Must(t, errors.Join(Backend{}.Mount(twin, target, 0), testenv.Holds(target)))
	v.Unmount(target)
}

func TestOneDeviceWithDirectIOServesEveryMount(t *testing.T) {
	v := subject(t, volume.Volume{Size: 16 << 20}, 64<<20).New(t)
	v.Mount(0)
	v.Mount(volume.ReadOnly)
	if devices := testenv.Run(t, "losetup", "-n", "--raw", "-O", "DIO", "-j", v.Path()); devices != "1\n" {
		t.Errorf("losetup lists %q", devices)
	}
	if _, err := attach(v.Data, false); !errors.Is(err, volume.ErrRefused) {
		t.Errorf("a second attach: %v", err)
	}
}

func TestAnImageAttachedByHandIsNeitherMountedAgainNorReleased(t *testing.T) {
	v := subject(t, volume.Volume{Size: 16 << 20}, 64<<20).New(t)
	target := v.Mount(0)
	device := strings.TrimSpace(testenv.Run(t, "losetup", "-f", "--show", v.Path()))
	defer testenv.Run(t, "losetup", "-d", device)
	if users, err := (Backend{}).Users(v.Data); len(users) != 1 {
		t.Errorf("its users are %q, %v", users, err)
	}
	mountErr := Backend{}.Mount(v.Data, testenv.TempDir(t), 0)
	v.Unmount(target)
	for _, err := range []error{mountErr, Backend{}.Release(v.Data)} {
		if !errors.Is(err, volume.ErrRefused) {
			t.Errorf("got %v", err)
		}
	}
}
