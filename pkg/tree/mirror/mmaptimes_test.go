package mirror_test

import (
	"errors"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
	"github.com/localpath-csi/localpath-csi/tests/treetest"
)

func mountTmpfs(t *testing.T) string {
	dir := testenv.TempDir(t)
	testenv.Must(t, unix.Mount("tmpfs", dir, "tmpfs", 0, ""))
	return dir
}

func mountOverlay(t *testing.T, on, options string) string {
	dir := testenv.TempDir(t)
	testenv.Must(t,
		errors.Join(os.Mkdir(on+"/lower", 0o700), os.Mkdir(on+"/upper", 0o700), os.Mkdir(on+"/work", 0o700)))
	testenv.Must(t, unix.Mount("overlay", dir, "overlay",
		0, "lowerdir="+on+"/lower,upperdir="+on+"/upper,workdir="+on+"/work"+options))
	return dir
}

// mountFUSE has the kernel cache times for long, as virtiofs may.
func mountFUSE(t *testing.T) string {
	testenv.NeedProgram(t, "bindfs")
	behind, dir := treetest.OwnFilesystem(t, "ext4"), testenv.TempDir(t)
	testenv.Run(t, "bindfs", "-o", "attr_timeout=600", behind, dir)
	return dir
}

// eachStamping runs a test on filesystems whose type says nothing of their times.
func eachStamping(t *testing.T, test func(t *testing.T, p *treetest.Pair, stamping mirror.MmapTimes)) {
	testenv.NeedRoot(t)
	for name, c := range map[string]struct {
		mount func(*testing.T) string
		want  mirror.MmapTimes
	}{
		"overlay": {func(t *testing.T) string {
			return mountOverlay(t, treetest.OwnFilesystem(t, "ext4"), "")
		}, mirror.MmapTimesOnWrite},
		"volatile overlay": {func(t *testing.T) string {
			return mountOverlay(t, treetest.OwnFilesystem(t, "ext4"), ",volatile")
		}, mirror.MmapTimesUnknown},
		"overlay on tmpfs": {func(t *testing.T) string {
			return mountOverlay(t, mountTmpfs(t), "")
		}, mirror.MmapTimesUnknown},
		"tmpfs": {mountTmpfs, mirror.MmapTimesUnknown},
		"FUSE":  {mountFUSE, mirror.MmapTimesOnFlush},
	} {
		t.Run(name, func(t *testing.T) {
			p := treetest.NewPair(t, c.mount(t))
			scratch, err := linux.OpenDir(p.Base+"/decoy", nil)
			testenv.Must(t, err)
			defer scratch.Close()
			got, err := mirror.ProbeMmapTimes(scratch, "probe")
			if err != nil || got != c.want {
				t.Fatalf("the probe gives %d, want %d: %v", got, c.want, err)
			}
			testenv.Eventually(t, func() error { return testenv.Holds(p.Base+"/decoy", "secret") })
			test(t, p, got)
		})
	}
}

func TestAHeldPassReadsOnlyWhatChangedWhereTimesTell(t *testing.T) {
	eachStamping(t, func(t *testing.T, p *treetest.Pair, stamping mirror.MmapTimes) {
		const large = 2 << 20
		testenv.Write(t, p.Source+"/directory/large", strings.Repeat("x", large))
		open, err := os.OpenFile(p.Source+"/directory/large", os.O_RDWR, 0) // as an idle database keeps it
		testenv.Must(t, err)
		defer open.Close()
		mapped := mapFile(t, p.Source+"/mapped")
		var read atomic.Int64
		c := mirror.NewCopy(p.From, p.To,
			mirror.Options{MmapTimes: stamping, Progress: func(bytes int64) { read.Add(bytes) }})
		for _, written := range []int64{0, int64(len(mapped))} {
			settle()
			if exact := treetest.MustPass(t, c, mirror.Live).Exact; exact != (stamping == mirror.MmapTimesOnWrite) {
				t.Errorf("a live pass: exact is %v", exact)
			}
			if written > 0 {
				mapped[0] = 'x'
			}
			want := written
			if stamping == mirror.MmapTimesUnknown {
				want = large + int64(len(mapped))
			}
			read.Store(0)
			if exact := treetest.MustPass(t, c, mirror.Held).Exact; !exact || read.Load() != want {
				t.Errorf("a held pass read %d bytes, want %d, and exact is %v", read.Load(), want, exact)
			}
			p.WantEqual(t)
		}
	})
}

func TestNoStampingMissesAWriteThroughAMapping(t *testing.T) {
	eachStamping(t, func(t *testing.T, p *treetest.Pair, stamping mirror.MmapTimes) {
		mapped := mapFile(t, p.Source+"/f")
		var during atomic.Bool
		c := mirror.NewCopy(p.From, p.To, mirror.Options{MmapTimes: stamping, Progress: func(int64) {
			if during.Load() {
				mapped[1]++
			}
		}})
		for i := range 8 {
			mapped[0]++ // so the page is dirty when the pass begins
			settle()
			during.Store(i&1 != 0)
			if treetest.MustPass(t, c, mirror.Live).Exact && during.Load() {
				t.Errorf("round %d: a file was written after it was read, and the pass is exact", i)
			}
			during.Store(false)
			if i&2 != 0 {
				settle()
				treetest.MustPass(t, c, mirror.Live)
			}
			if i&4 != 0 {
				mapped[2]++
			}
			if !treetest.MustPass(t, c, mirror.Held).Exact {
				t.Errorf("round %d: the held pass is not exact", i)
			}
			testenv.WantFile(t, p.Destination+"/f", string(mapped))
		}
	})
}
