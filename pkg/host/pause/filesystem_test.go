package pause

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

// image is a loop filesystem that is thawed before the test ends.
type image struct {
	*testenv.Filesystem
	t *testing.T
}

func newImage(t *testing.T, fstype string) image {
	i := image{testenv.NewFilesystem(t, fstype, map[string]int64{"ext4": 16 << 20, "xfs": 300 << 20}[fstype]), t}
	t.Cleanup(func() { i.thaw() })
	return i
}

func onEachFilesystem(t *testing.T, test func(t *testing.T, n *node, disk image)) {
	for _, fstype := range []string{"ext4", "xfs"} {
		t.Run(fstype, func(t *testing.T) { test(t, newNode(t), newImage(t, fstype)) })
	}
}

// withRoot calls use only if the path still leads to a loop device.
func (i image) withRoot(use func(root *linux.Dir)) {
	root, err := linux.OpenDir(i.Path, nil)
	must(i.t, err)
	defer root.Close()
	self, err := root.Stat("")
	must(i.t, err)
	loop, err := root.LoopBehind()
	must(i.t, err)
	defer loop.Close()
	if loop != nil && self.MountRoot {
		use(root)
	}
}

func (i image) freeze() {
	i.withRoot(func(root *linux.Dir) { must(i.t, root.FreezeFilesystem()) })
	i.t.Cleanup(func() { i.thaw() })
}

func (i image) thaw() (wasFrozen bool) {
	i.withRoot(func(root *linux.Dir) {
		var err error
		wasFrozen, err = root.ThawFilesystem()
		must(i.t, err)
	})
	return wasFrozen
}

func (i image) startWriter() writer {
	w := startWriter(i.t, i.Path, func(int) {})
	i.t.Cleanup(func() { i.thaw() }) // or it could not be killed
	return w
}

func (i image) pause(p *Pauser, limit time.Duration, work func(context.Context) error) (time.Duration, error) {
	return p.Filesystem(i.t.Context(), openDir(i.t, i.Path, nil), []string{i.Path}, limit, work)
}

// blocked passes once the writer waits for a frozen filesystem.
func (w writer) blocked() error {
	where, err := os.ReadFile(fmt.Sprintf("/proc/%d/wchan", w.pid))
	if err == nil && !strings.Contains(string(where), "rwsem") {
		return fmt.Errorf("the writer is in %q", where)
	}
	return err
}

func TestAFrozenImageIsCleanAndWhole(t *testing.T) {
	onEachFilesystem(t, func(t *testing.T, n *node, disk image) {
		w, copied := disk.startWriter(), testenv.TempDir(t)
		var size int64
		held, err := disk.pause(n.open(), ample, do(func() {
			w.wantStill()
			size = w.size()
			testenv.Run(t, "cp", "--sparse=always", filepath.Join(disk.Path, "../image"), copied)
		}))
		if err != nil || held == 0 || n.noted() {
			t.Fatalf("held for %s, noted %t: %v", held, n.noted(), err)
		}
		w.wantRunning()

		options := "loop,ro,norecovery"
		if strings.HasSuffix(t.Name(), "xfs") {
			options += ",nouuid"
		}
		testenv.Run(t, "mount", "-o", options, filepath.Join(copied, "image"), copied)
		testenv.WantFile(t, filepath.Join(copied, "lines"), strings.Repeat("line\n", int(size)/len("line\n")))
	})
}

func TestAFilesystemThawsAtTheLimit(t *testing.T) {
	onEachFilesystem(t, func(t *testing.T, n *node, disk image) {
		w, p := disk.startWriter(), n.open()
		_, err := disk.pause(p, 300*time.Millisecond, func(context.Context) error {
			return os.WriteFile(filepath.Join(disk.Path, "stuck until the thaw"), nil, 0o600)
		})
		wantError(t, err, ErrTooLong, "300ms")
		_, err = disk.pause(p, time.Nanosecond, never(t))
		wantError(t, err, ErrTooLong, "")
		w.wantRunning()
	})
}

func TestAFreezeEndsWhenTheImagesDiskHasFailed(t *testing.T) {
	outer := testenv.NewFilesystemInMemory(t, "xfs", 1<<30)
	root := openDir(t, outer.NewImageOnIt("xfs", 300<<20).Path, nil)
	loop, err := root.LoopBehind()
	must(t, err)
	defer loop.Close()
	h := &filesystemHold{root: root, loop: loop, noted: &filesystemNote{}}
	must(t, errors.Join(root.Mkdir("only in the log", 0o700), h.prepare(t.Context(), ample), outer.CutPower()))

	rescue := time.AfterFunc(time.Minute, func() { _ = loop.LimitXFSRetries(0) })
	_ = h.freeze(t.Context()) // a filesystem that has shut down may or may not count as frozen
	if !rescue.Stop() {
		t.Error("the freeze has waited for the disk")
	}
	_, _ = h.thaw()
	h.close()
	testenv.WantFile(t, fmt.Sprintf("/sys/fs/xfs/loop%d/error/metadata/EIO/retry_timeout_seconds", loop.Number), "-1\n")
}

func TestOnlyALoopDevicesFilesystemIsFrozen(t *testing.T) {
	testenv.NeedRoot(t)
	n, decoy := newNode(t), testenv.TempDir(t)
	testenv.Run(t, "mount", "-t", "tmpfs", "tmpfs", decoy)
	_, err := n.open().Filesystem(t.Context(), openDir(t, decoy, nil), nil, ample, never(t))
	wantError(t, err, ErrCannotHold, "on a loop device")
}

func TestAnotherProgramsFreezeOfAFilesystem(t *testing.T) {
	onEachFilesystem(t, func(t *testing.T, n *node, disk image) {
		p := n.open()
		disk.freeze()
		held, err := disk.pause(p, ample, never(t))
		wantError(t, err, ErrCannotHold, "another program has frozen")
		if noted, frozen := n.noted(), disk.thaw(); held != 0 || noted || !frozen {
			t.Fatalf("held for %s, noted %t, frozen %t", held, noted, frozen)
		}
		_, err = disk.pause(p, ample, do(func() { disk.thaw() }))
		wantError(t, err, ErrCannotHold, "another program thawed")
	})
}

func TestFilesystemOfAKilledDriverIsThawed(t *testing.T) {
	killMidPause := func(t *testing.T, n *node, disk image) {
		said, kill := n.startDriver(disk.Path, "")
		if kill(); said != "paused" {
			t.Fatalf("the driver said %q", said)
		}
	}
	t.Run("mounted", func(t *testing.T) {
		onEachFilesystem(t, func(t *testing.T, n *node, disk image) {
			w := disk.startWriter()
			killMidPause(t, n, disk)
			w.wantStill()
			if n.open(); n.noted() {
				t.Fatal("the note is still there")
			}
			w.wantRunning()
		})
	})
	t.Run("unmounted since", func(t *testing.T) {
		onEachFilesystem(t, func(t *testing.T, n *node, disk image) {
			killMidPause(t, n, disk)
			disk.Unmount()
			attached := func() error { return testenv.NoLoops(t, filepath.Dir(disk.Path)) }
			if attached() == nil {
				t.Error("the freeze did not outlive the mount")
			}
			n.open()
			testenv.Eventually(t, attached)
		})
	})
	t.Run("unless its device has another image", func(t *testing.T) {
		n, disk := newNode(t), newImage(t, "ext4")
		killMidPause(t, n, disk)
		var file noteFile
		left, err := file.open(n.state)
		must(t, err)
		defer file.close()
		left.Filesystem.ImageInode++
		must(t, file.write(left))
		if n.open(); n.noted() || !disk.thaw() {
			t.Fatal("the note stayed, or the other image was thawed")
		}
	})
}
