package mirror_test

import (
	"bytes"
	"context"
	"errors"
	"os"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
	"github.com/localpath-csi/localpath-csi/tests/treetest"
)

func eachWay(t *testing.T, test func(t *testing.T, p *treetest.Pair, start func(mirror.Options) treetest.Passer)) {
	parent := treetest.OwnFilesystem(t, "ext4")
	for name, way := range ways {
		t.Run(name, func(t *testing.T) {
			p := treetest.NewPair(t, parent)
			test(t, p, func(options mirror.Options) treetest.Passer {
				c, stop := way(p, options)
				t.Cleanup(func() { _ = stop() })
				return c
			})
		})
	}
}

func TestACopyKeepsEverything(t *testing.T) {
	eachWay(t, func(t *testing.T, p *treetest.Pair, start func(mirror.Options) treetest.Passer) {
		s, odd := p.Source, "/\x01\xff\n*"+strings.Repeat("n", 251)
		testenv.Write(t, s+"/d/setuid", "program")
		testenv.Write(t, s+odd, "")
		capability := "\x01\x00\x00\x02\x00\x04\x00\x00" + strings.Repeat("\x00", 12)
		testenv.Must(t, errors.Join(
			os.Chown(s+"/d/setuid", 70, 80), unix.Chmod(s+"/d/setuid", 0o6751), unix.Setxattr(s+"/d/setuid",
				"security.capability", []byte(capability), 0),
			unix.Setxattr(s+"/d", "system.posix_acl_default", []byte(userACL), 0), unix.Setxattr(s+odd,
				"system.posix_acl_access", []byte(userACL), 0),
			unix.Setxattr(s, "user.empty", nil, 0), os.Chown(s, 1, 2), unix.Chmod(s, 0o3770),
			os.Symlink("../decoy", s+"/out"), os.Lchown(s+"/out", 5, 6), unix.Lsetxattr(s+"/out", "trusted.note",
				[]byte("of a link"), 0),
			unix.Mkfifo(s+"/fifo", 0o640), unix.Mknod(s+"/socket", unix.S_IFSOCK|0o600, 0), unix.Mknod(s+"/whiteout",
				unix.S_IFCHR, 0),
			os.Link(s+"/d/setuid", s+"/again"), os.Link(s+"/fifo", s+"/d/fifo"),
			treetest.Overwrite(s+"/sparse", []byte("middle"), 20<<20), os.Truncate(s+"/sparse", 40<<20),
		))
		decoy := treetest.Inventory(t, p.Base+"/decoy")
		if result := treetest.MustPass(t, start(mirror.Options{}), mirror.Held); !result.Exact || result.Entries != 9 ||
			result.Bytes != 7+4096 {
			t.Errorf("the result is %+v", result)
		}
		p.WantEqual(t)
		if taken := blocksOf(t, p.Destination+"/sparse"); taken != 4096 {
			t.Errorf("a file with one block of data takes %d bytes", taken)
		}
		if after := treetest.Inventory(t, p.Base+"/decoy"); strings.Join(after, "") != strings.Join(decoy, "") {
			t.Errorf("the decoy changed: %q", after)
		}
	})
}

func TestACopyOfAnIdleSourceKeepsSmallHolesAndLeavesTheCacheToOthers(t *testing.T) {
	const large, page = 48 << 20, 4096
	p := treetest.NewPair(t, testenv.NewFilesystem(t, "ext4", 4*large).Path)
	testenv.Write(t, p.Source+"/large", strings.Repeat("data", large/4))
	testenv.Write(t, p.Source+"/hole", "")
	testenv.Must(t, os.Truncate(p.Source+"/hole", 100))
	c, stop := ways["local"](p, mirror.Options{})
	treetest.MustPass(t, c, mirror.Idle)

	testenv.Must(t, stop())
	mapped, states := mapWhole(t, p.Destination+"/large", large), make([]byte, large/page)
	if _, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&mapped[0])), large,
		uintptr(unsafe.Pointer(&states[0]))); errno != 0 {
		t.Fatal(errno)
	}
	if cached := bytes.Count(states, []byte{1}); cached > len(states)/2 {
		t.Errorf("%d of its %d pages are cached", cached, len(states))
	}
	if p.WantEqual(t); blocksOf(t, p.Destination+"/hole") != 0 {
		t.Error("a small hole has been filled")
	}
}

func TestANewOwnerOrModeAloneIsCopied(t *testing.T) {
	eachWay(t, func(t *testing.T, p *treetest.Pair, start func(mirror.Options) treetest.Passer) {
		file, c := p.Source+"/f", start(mirror.Options{})
		testenv.Write(t, file, "program")
		for _, step := range []struct {
			uid, gid int
			mode     uint32
		}{{0, 0, 0o600}, {0, 0, 0o6755}, {7, 0, 0o6755}, {7, 8, 0o6755}, {7, 8, 0o755}, {0, 0, 0o755}} {
			testenv.Must(t, errors.Join(os.Chown(file, step.uid, step.gid), unix.Chmod(file, step.mode)))
			treetest.MustPass(t, c, mirror.Held)
			p.WantEqual(t)
		}
	})
}

// change makes one random change among few names, so that they often meet. Many fail, which is fine.
func change(r *rapid.T, root string) {
	path := func() string {
		return root + "/" + strings.Join(rapid.SliceOfN(rapid.SampledFrom([]string{"a", "b", "c"}), 1, 3).Draw(r,
			"path"), "/")
	}
	size := func() int64 { return rapid.SampledFrom([]int64{0, 1, 4096, 70_000, 1<<20 + 5}).Draw(r, "size") }
	switch at := path(); rapid.IntRange(0, 14).Draw(r, "change") {
	case 0, 1:
		_ = os.MkdirAll(at, 0o755)
	case 2, 3, 4:
		_ = treetest.Overwrite(at, bytes.Repeat([]byte{rapid.Byte().Draw(r, "byte")}, int(size())), size())
	case 5, 6:
		_ = os.Link(path(), at)
	case 7:
		_ = unix.Rename(path(), at)
	case 8:
		_ = unix.Renameat2(unix.AT_FDCWD, path(), unix.AT_FDCWD, at, unix.RENAME_EXCHANGE)
	case 9:
		_ = os.RemoveAll(at)
	case 10:
		_ = os.Truncate(at, size())
	case 11:
		_ = os.Symlink("nowhere", at)
	case 12:
		_ = unix.Lsetxattr(at, rapid.SampledFrom([]string{
			"user.x", "system.posix_acl_default", "system.posix_acl_access",
		}).Draw(r, "xattr"), []byte(userACL), 0)
	case 13:
		_, _ = unix.Lremovexattr(at, "user.x"), os.Lchown(at, int(size()), 1)
	case 14:
		if fd, err := unix.Open(at, unix.O_WRONLY, 0); err == nil {
			_, _ = unix.Fallocate(fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, size(),
				size()+1), unix.Close(fd)
		}
	}
}

func TestEachPassCatchesUpWithRandomChanges(t *testing.T) {
	for _, setting := range []string{"ext4 local", "ext4 stream", "xfs local"} {
		t.Run(setting, func(t *testing.T) {
			t.Parallel()
			fstype, way, _ := strings.Cut(setting, " ")
			parent := treetest.OwnFilesystem(t, fstype)
			rapid.Check(t, func(r *rapid.T) {
				p := treetest.NewPair(t, parent)
				defer os.RemoveAll(p.Base) //nolint:errcheck // it only makes room
				c, stop := ways[way](p, mirror.Options{Reflink: true})
				defer stop() //nolint:errcheck // the passes say what went wrong
				for _, changes := range []int{40, 4, 1, 4, 10} {
					for range changes {
						change(r, p.Source)
					}
					settle()
					result, err := c.Pass(t.Context(),
						rapid.SampledFrom([]mirror.Mode{
							mirror.Live, mirror.Live, mirror.Live, mirror.Held, mirror.Thorough, mirror.Idle,
						}).Draw(r, "mode"))
					if difference := p.Difference(t); err != nil || !result.Exact || difference != "" {
						r.Fatalf("%+v, %v, %s", result, err, difference)
					}
				}
			})
		})
	}
}

func TestSwappedDirectoriesDoNotMixUpLinkedFiles(t *testing.T) {
	eachWay(t, func(t *testing.T, p *treetest.Pair, start func(mirror.Options) treetest.Passer) {
		for _, name := range []string{"a", "b"} {
			testenv.Write(t, p.Source+"/"+name+"/f", strings.Repeat(name, 2*mirror.SmallFile))
			testenv.Must(t, os.Link(p.Source+"/"+name+"/f", p.Source+"/link-"+name))
		}
		c := start(mirror.Options{})
		for range 3 {
			settle()
			treetest.MustPass(t, c, mirror.Live)
			p.WantEqual(t)
			testenv.Must(t,
				unix.Renameat2(unix.AT_FDCWD, p.Source+"/a", unix.AT_FDCWD, p.Source+"/b", unix.RENAME_EXCHANGE))
		}
	})
}

func TestALaterPassTouchesOnlyWhatChangedAndAThoroughOneAll(t *testing.T) {
	eachWay(t, func(t *testing.T, p *treetest.Pair, start func(mirror.Options) treetest.Passer) {
		for i := range 600 {
			testenv.Write(t, p.Source+"/d"+strconv.Itoa(i%2)+"/"+strconv.Itoa(i), "content")
		}
		c := start(mirror.Options{})
		settle()
		treetest.MustPass(t, c, mirror.Live)
		testenv.Must(t, treetest.Overwrite(p.Source+"/d1/1", []byte("C"), 0))
		if result := treetest.MustPass(t, c, mirror.Held); result.Changed != 1 || result.Entries != 603 ||
			!result.Exact {
			t.Errorf("after one change the result is %+v", result)
		}
		p.WantEqual(t)
		testenv.Must(t, treetest.Overwrite(p.Destination+"/d0/0", []byte("rot"), 0))
		treetest.MustPass(t, c, mirror.Thorough)
		p.WantEqual(t)
	})
}

func TestAnyDepthTakesFewDescriptors(t *testing.T) {
	eachWay(t, func(t *testing.T, p *treetest.Pair, start func(mirror.Options) treetest.Passer) {
		const depth = 3000
		bottom := func(root int, create bool) int {
			fd, _ := unix.Dup(root)
			for range depth {
				if create {
					testenv.Must(t, unix.Mkdirat(fd, "deeper", 0o755))
				}
				next, err := tree.OpenDir(fd, "deeper")
				testenv.Must(t, errors.Join(err, unix.Close(fd)))
				fd = next
			}
			t.Cleanup(func() { _ = unix.Close(fd) })
			return fd
		}
		source := bottom(p.From.Dir.Fd(), true)
		testenv.Must(t,
			errors.Join(unix.Mknodat(source, "one", unix.S_IFREG, 0), unix.Linkat(source, "one", source, "two", 0)))
		var most, calls atomic.Int64
		treetest.MustPass(t, start(mirror.Options{Reserve: func(int64, bool) error {
			if calls.Add(1)%500 == 0 {
				most.Store(max(most.Load(), int64(treetest.OpenDescriptors(t))))
			}
			return nil
		}}), mirror.Held)
		var stat unix.Stat_t
		if err := unix.Fstatat(bottom(p.To.Dir.Fd(), false), "two", &stat, 0); err != nil || stat.Nlink != 2 ||
			most.Load() > 200 {
			t.Errorf("at the bottom: %v, %d links, with %d descriptors open", err, stat.Nlink, most.Load())
		}
	})
}

func TestARawImageKeepsItsSizeAndItsBlocks(t *testing.T) {
	eachWay(t, func(t *testing.T, p *treetest.Pair, start func(mirror.Options) treetest.Passer) {
		p.From.Name, p.To.Name = "image", "image"
		source, destination := p.Source+"/image", p.Destination+"/image"
		testenv.Must(t,
			errors.Join(treetest.Overwrite(source, bytes.Repeat([]byte("x"), 3<<20), 1<<20),
				os.Truncate(source, 8<<20)))
		testenv.Run(t, "fallocate", "-l", "16MiB", destination)
		c := start(mirror.Options{Reflink: true})
		treetest.MustPass(t, c, mirror.Live)
		testenv.Run(t, "fallocate", "-p", "-o", "2MiB", "-l", "1MiB", source)
		testenv.Must(t, treetest.Overwrite(source, []byte("late"), 7<<20))
		result := treetest.MustPass(t, c, mirror.Held)
		testenv.Run(t, "cmp", "-n", "8MiB", source, destination)
		if taken := blocksOf(t, destination); taken < 16<<20 || !result.Exact {
			t.Errorf("the destination has %d bytes of blocks after %+v", taken, result)
		}
	})
}

func TestRoomIsAskedForFirstAndGivenBack(t *testing.T) {
	eachWay(t, func(t *testing.T, p *treetest.Pair, start func(mirror.Options) treetest.Passer) {
		errFull := errors.New("no more room")
		var taken atomic.Int64
		c := start(mirror.Options{Reserve: func(bytes int64, _ bool) error {
			if taken.Add(bytes) > 12<<20 {
				return errFull
			}
			return nil
		}})
		for _, name := range []string{"/a", "/a", "/b"} {
			_ = os.RemoveAll(p.Source + "/a")
			treetest.MustPass(t, c, mirror.Held)
			testenv.Write(t, p.Source+name+"/f", strings.Repeat("x", 10<<20))
			treetest.MustPass(t, c, mirror.Held)
			if got := taken.Load(); got < 10<<20 || got > 10<<20+16<<10 {
				t.Fatalf("10 MiB took %d bytes", got)
			}
		}
		testenv.Write(t, p.Source+"/more", strings.Repeat("x", 10<<20))
		if _, err := c.Pass(t.Context(), mirror.Held); err == nil || !strings.Contains(err.Error(), errFull.Error()) ||
			blocksOf(t, p.Destination+"/more") > 2<<20 {
			t.Errorf("past its room the copy gave %v", err)
		}
	})
}

func TestReflinksAreUsedOnlyWhenAllowed(t *testing.T) {
	parent := treetest.OwnFilesystem(t, "xfs")
	for _, reflink := range []bool{true, false} {
		p := treetest.NewPair(t, parent)
		testenv.Write(t, p.Source+"/f", strings.Repeat("x", 32<<20))
		free := func() int64 {
			testenv.Must(t, p.To.Dir.SyncFilesystem())
			space, err := p.To.Dir.Space()
			testenv.Must(t, err)
			return space.Free
		}
		var shared atomic.Int64
		before := free()
		treetest.MustPass(t, mirror.NewCopy(p.From,
			p.To, mirror.Options{Reflink: reflink, Reserve: func(bytes int64, isShared bool) error {
				if isShared {
					shared.Add(bytes)
				}
				return nil
			}}), mirror.Held)
		p.WantEqual(t)
		if took := before - free(); (took < 1<<20) != reflink || (shared.Load() == 32<<20) != reflink {
			t.Errorf("with Reflink %v the copy took %d bytes and shared %d", reflink, took, shared.Load())
		}
	}
}

func TestACancelledPassLeaksNothingAndCanBeRepeated(t *testing.T) {
	p := treetest.NewPair(t, treetest.OwnFilesystem(t, "ext4"))
	for i := range 2000 {
		testenv.Write(t, p.Source+"/d"+strconv.Itoa(i%50)+"/"+strconv.Itoa(i), "content")
	}
	ctx, cancel := context.WithCancel(t.Context())
	var files atomic.Int64
	c := mirror.NewCopy(p.From, p.To, mirror.Options{Progress: func(int64) {
		if files.Add(1) == 300 {
			cancel()
		}
	}})
	before := treetest.OpenDescriptors(t)
	if _, err := c.Pass(ctx, mirror.Live); !errors.Is(err, context.Canceled) || files.Load() > 400 ||
		treetest.OpenDescriptors(t) > before {
		t.Fatalf("%v, after %d files, with %d more descriptors", err, files.Load(), treetest.OpenDescriptors(t)-before)
	}
	treetest.MustPass(t, c, mirror.Held)
	p.WantEqual(t)
}
