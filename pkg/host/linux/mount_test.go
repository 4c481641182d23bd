package linux

import (
	"errors"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

// bindRig has shared mounts, as a node does. What is mounted at target propagates to hostTarget.
type bindRig struct {
	top, source, target, hostTarget string
	bind                            func(attributes uint64) error
}

// eachKernel runs a test as this kernel is, and as if it had no mount_setattr.
func eachKernel(t *testing.T, sourceFlags uintptr, test func(*testing.T, bindRig)) {
	testenv.NeedRoot(t)
	t.Run("this kernel", func(t *testing.T) { test(t, newBindRig(t, sourceFlags)) })
	t.Run("before 5.12", func(t *testing.T) {
		r := newBindRig(t, sourceFlags)
		bind := r.bind
		r.bind = func(attributes uint64) error {
			return withoutCall(t, unix.SYS_MOUNT_SETATTR, unix.ENOSYS, func() error { return bind(attributes) })
		}
		test(t, r)
	})
}

func newBindRig(t *testing.T, sourceFlags uintptr) bindRig {
	top := testenv.TempDir(t)
	r := bindRig{top: top, source: top + "/disk/volume", target: top + "/pods/target", hostTarget: top + "/host/target"}
	for name, flags := range map[string]uintptr{top + "/disk": sourceFlags, top + "/pods": 0} {
		testenv.Must(t, os.Mkdir(name, 0o755))
		testenv.Must(t, unix.Mount("tmpfs", name, "tmpfs", flags, ""))
		testenv.Must(t, unix.Mount("", name, "", unix.MS_SHARED, ""))
	}
	testenv.Must(t,
		errors.Join(os.MkdirAll(r.source+"/sub", 0o755), os.Mkdir(r.target, 0o755), os.Mkdir(top+"/host", 0o755)))
	testenv.Must(t, unix.Mount(top+"/pods", top+"/host", "", unix.MS_BIND, ""))
	source, err := OpenDir(r.source, nil)
	testenv.Must(t, err)
	t.Cleanup(source.Close)
	r.bind = func(attributes uint64) error { return Bind(source.Fd(), r.target, attributes) }
	return r
}

func wantOptions(t *testing.T, point, want string) {
	t.Helper()
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(point))
	testenv.Must(t, err)
	var found []string
	for _, m := range mounts {
		found = append(found, m.Options)
	}
	if !slices.Equal(found, []string{want}) {
		t.Errorf("%s has mounts with %q, want one with %q", point, found, want)
	}
}

func TestBindAddsFlagsToThoseOfTheSource(t *testing.T) {
	eachKernel(t, unix.MS_NOSUID|unix.MS_NOATIME, func(t *testing.T, r bindRig) {
		for attributes, want := range map[uint64]string{
			0:                      "rw,nosuid,noatime",
			unix.MOUNT_ATTR_RDONLY: "ro,nosuid,noatime",
			unix.MOUNT_ATTR_NODEV | unix.MOUNT_ATTR_NOEXEC: "rw,nosuid,nodev,noexec,noatime",
			unix.MOUNT_ATTR_NODIRATIME:                     "rw,nosuid,noatime,nodiratime",
			AtimeChosen | unix.MOUNT_ATTR_RELATIME:         "rw,nosuid,relatime",
			AtimeChosen | unix.MOUNT_ATTR_STRICTATIME:      "rw,nosuid",
		} {
			testenv.Must(t, r.bind(attributes))
			wantOptions(t, r.target, want)
			wantOptions(t, r.hostTarget, want)
			wantOptions(t, r.top+"/disk", "rw,nosuid,noatime")
			testenv.Must(t, Unmount(r.target))
		}
	})
}

func TestAReadOnlyBindIsAtNoMomentWritableOnTheHost(t *testing.T) {
	eachKernel(t, 0, func(t *testing.T, r bindRig) {
		var stop atomic.Bool
		var writer sync.WaitGroup
		defer writer.Wait()
		defer stop.Store(true)
		writer.Go(func() {
			for !stop.Load() {
				_ = unix.Mkdir(r.hostTarget+"/sub/written", 0o755) // only the source has sub
			}
		})
		for range 50 {
			testenv.Must(t, r.bind(unix.MOUNT_ATTR_RDONLY))
			testenv.Must(t, unix.Unmount(r.target, unix.MNT_DETACH))
		}
		testenv.Must(t, testenv.Holds(r.source+"/sub"))
	})
}

func TestMountsInsideABindAreSharedWithItsSourceAndOutliveIt(t *testing.T) {
	eachKernel(t, 0, func(t *testing.T, r bindRig) {
		testenv.Must(t, unix.Mount("tmpfs", r.source+"/sub", "tmpfs", 0, ""))
		testenv.Write(t, r.source+"/sub/file", "earlier")
		testenv.Must(t, r.bind(unix.MOUNT_ATTR_NOEXEC))
		testenv.WantFile(t, r.hostTarget+"/sub/file", "earlier")
		testenv.Must(t, os.Mkdir(r.source+"/later", 0o755))
		testenv.Must(t, unix.Mount("tmpfs", r.hostTarget+"/later", "tmpfs", 0, ""))
		testenv.Write(t, r.hostTarget+"/later/file", "later")

		testenv.Must(t, errors.Join(RemoveMountPoint(r.target), testenv.Holds(r.top+"/host")))
		testenv.WantFile(t, r.source+"/sub/file", "earlier")
		testenv.WantFile(t, r.source+"/later/file", "later")
	})
}

func TestAFailedBindLeavesNoMount(t *testing.T) {
	eachKernel(t, 0, func(t *testing.T, r bindRig) {
		before := testenv.MountsBelow(t, r.top)
		testenv.Must(t, os.Remove(r.target))
		if err := r.bind(unix.MOUNT_ATTR_RDONLY); !errors.Is(err, unix.ENOENT) {
			t.Errorf("got %v", err)
		}
		if after := testenv.MountsBelow(t, r.top); !slices.Equal(before, after) {
			t.Errorf("the mounts were %q and are %q", before, after)
		}
	})
}

func TestOpenWritableWritesAndLeavesTheMountReadOnly(t *testing.T) {
	testenv.NeedRoot(t)
	r := newBindRig(t, 0)
	testenv.Must(t, r.bind(unix.MOUNT_ATTR_RDONLY))
	mkdir := func(name string) error {
		return OpenWritable(r.target, func(d *Dir) error { return d.Mkdir(name, 0o755) })
	}
	testenv.Must(t, mkdir("new"))
	testenv.Must(t, withoutCall(t, unix.SYS_MOUNT_SETATTR, unix.ENOSYS, func() error { return mkdir("old") }))
	testenv.Must(t, testenv.Holds(r.source, "new", "old", "sub"))
	wantOptions(t, r.target, "ro,relatime")
	wantOptions(t, r.hostTarget, "ro,relatime")
}
