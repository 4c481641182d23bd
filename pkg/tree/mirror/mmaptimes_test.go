package mirror

import (
	"errors"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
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
	behind, dir := ownFilesystem(t, "ext4"), testenv.TempDir(t)
	testenv.Run(t, "bindfs", "-o", "attr_timeout=600", behind, dir)
	return dir
}

// eachStamping runs a test on filesystems whose type says nothing of their times.
func eachStamping(t *testing.T, test func(t *testing.T, p *pair, stamping Stamping)) {
	testenv.NeedRoot(t)
	for name, c := range map[string]struct {
		mount func(*testing.T) string
		want  Stamping
	}{
		"overlay": {func(t *testing.T) string {
			return mountOverlay(t, ownFilesystem(t, "ext4"), "")
		}, StampsOnWrite},
		"volatile overlay": {func(t *testing.T) string {
			return mountOverlay(t, ownFilesystem(t, "ext4"), ",volatile")
		}, StampsUnknown},
		"overlay on tmpfs": {func(t *testing.T) string { return mountOverlay(t, mountTmpfs(t), "") }, StampsUnknown},
		"tmpfs":            {mountTmpfs, StampsUnknown},
		"FUSE":             {mountFUSE, StampsOnFlush},
	} {
		t.Run(name, func(t *testing.T) {
			p := newPair(t, c.mount(t))
			scratch, err := linux.OpenDir(p.base+"/decoy", nil)
			testenv.Must(t, err)
			defer scratch.Close()
			got, err := ProbeStamping(scratch, "probe")
			if err != nil || got != c.want {
				t.Fatalf("the probe gives %d, want %d: %v", got, c.want, err)
			}
			testenv.Eventually(t, func() error { return testenv.Holds(p.base+"/decoy", "secret") })
			test(t, p, got)
		})
	}
}

func TestAHeldPassReadsOnlyWhatChangedWhereTimesTell(t *testing.T) {
	eachStamping(t, func(t *testing.T, p *pair, stamping Stamping) {
		const large = 2 << 20
		testenv.Write(t, p.source+"/directory/large", strings.Repeat("x", large))
		open, err := os.OpenFile(p.source+"/directory/large", os.O_RDWR, 0) // as an idle database keeps it
		testenv.Must(t, err)
		defer open.Close()
		mapped := mapFile(t, p.source+"/mapped")
		var read atomic.Int64
		c := NewCopy(p.from, p.to, Options{Stamping: stamping, Progress: func(bytes int64) { read.Add(bytes) }})
		for _, written := range []int64{0, int64(len(mapped))} {
			settle()
			if exact := mustPass(t, c, Live).Exact; exact != (stamping == StampsOnWrite) {
				t.Errorf("a live pass: exact is %v", exact)
			}
			if written > 0 {
				mapped[0] = 'x'
			}
			want := written
			if stamping == StampsUnknown {
				want = large + int64(len(mapped))
			}
			read.Store(0)
			if exact := mustPass(t, c, Held).Exact; !exact || read.Load() != want {
				t.Errorf("a held pass read %d bytes, want %d, and exact is %v", read.Load(), want, exact)
			}
			p.wantEqual(t)
		}
	})
}

func TestNoStampingMissesAWriteThroughAMapping(t *testing.T) {
	eachStamping(t, func(t *testing.T, p *pair, stamping Stamping) {
		mapped := mapFile(t, p.source+"/f")
		var during atomic.Bool
		c := NewCopy(p.from, p.to, Options{Stamping: stamping, Progress: func(int64) {
			if during.Load() {
				mapped[1]++
			}
		}})
		for i := range 8 {
			mapped[0]++ // so the page is dirty when the pass begins
			settle()
			during.Store(i&1 != 0)
			if mustPass(t, c, Live).Exact && during.Load() {
				t.Errorf("round %d: a file was written after it was read, and the pass is exact", i)
			}
			during.Store(false)
			if i&2 != 0 {
				settle()
				mustPass(t, c, Live)
			}
			if i&4 != 0 {
				mapped[2]++
			}
			if !mustPass(t, c, Held).Exact {
				t.Errorf("round %d: the held pass is not exact", i)
			}
			testenv.WantFile(t, p.destination+"/f", string(mapped))
		}
	})
}
