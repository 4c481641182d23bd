package tree

import (
	"errors"
	"os"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/selinux"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

const someLabel = "system_u:object_r:container_file_t:s0"

func hasSomeLabel(path string) bool {
	buffer := make([]byte, 256)
	n, err := unix.Lgetxattr(path, labelXattr, buffer)
	return err == nil && string(buffer[:n]) == someLabel
}

// Without SELinux a label is an attribute like any other.
func labelledPair(t *testing.T) *pair {
	if selinux.Enabled() {
		t.Skip("this machine's policy decides on labels")
	}
	p := newPair(t, ownFilesystem(t, "ext4"))
	testenv.Write(t, p.source+"/directory/file", "data")
	return p
}

func TestRelabelStaysInsideAndChangesEachFileOnce(t *testing.T) {
	p := labelledPair(t)
	testenv.Must(t, errors.Join(os.Symlink(p.base+"/decoy", p.source+"/link"), unix.Mkfifo(p.source+"/fifo", 0o600),
		os.Mkdir(p.source+"/point", 0o755), unix.Mount(p.base+"/decoy", p.source+"/point", "", unix.MS_BIND, "")))
	for _, want := range []int{5, 0} {
		if changed, err := Relabel(t.Context(), p.from.Dir, someLabel); err != nil || changed != want {
			t.Errorf("changed %d, want %d: %v", changed, want, err)
		}
	}
	for path, want := range map[string]bool{
		"source": true, "source/directory/file": true, "source/link": true, "source/fifo": true,
		"decoy": false, "decoy/secret": false,
	} {
		if hasSomeLabel(p.base+"/"+path) != want {
			t.Errorf("%s: labelled is %v", path, !want)
		}
	}
}

func TestARelabelDuringACopyCostsOnePassAndDoesNotTravel(t *testing.T) {
	p := labelledPair(t)
	settle()
	var failed error
	relabel := sync.OnceFunc(func() { _, failed = Relabel(t.Context(), p.from.Dir, someLabel) })
	c := NewCopy(p.from, p.to, Options{Progress: func(int64) { relabel() }})
	during := mustPass(t, c, Live).Exact
	settle()
	if after := mustPass(t, c, Live).Exact; during || !after || failed != nil {
		t.Errorf("exact is %v during the relabel and %v after it: %v", during, after, failed)
	}
	testenv.WantFile(t, p.destination+"/directory/file", "data")
	if hasSomeLabel(p.destination) || hasSomeLabel(p.destination+"/directory/file") {
		t.Error("the copy has the source's label")
	}
}
