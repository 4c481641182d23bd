package store

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func TestAUsageReachesOtherNodesThroughNoFile(t *testing.T) {
	dir := newShare(t)
	keeper, other := join(t, dir, "a", nil), join(t, dir, "b", nil)
	work, err := keeper.OpenWork("data", keeper.self)
	testenv.Must(t, err)
	work.Close()
	if got := other.Usage("data"); got != nil {
		t.Fatalf("an unmeasured volume has %v", got)
	}
	folder := filepath.Dir(work.Path(""))
	large := tree.Size{Bytes: 9 << 40, Inodes: 7}
	for i, size := range []tree.Size{{Bytes: 4096, Inodes: 1}, large, large} {
		if i > 0 { // as a second keeper leaves it
			testenv.Must(t, os.Mkdir(filepath.Join(folder, "usage@1@1"), 0o777))
		}
		testenv.Must(t, keeper.SetUsage("data", size))
		if got := other.Usage("data"); got == nil || *got != size {
			t.Fatalf("got %v, want %v", got, size)
		}
		entries, err := os.ReadDir(folder)
		if err != nil || len(entries) != 2 || !entries[0].IsDir() || !entries[1].IsDir() {
			t.Fatalf("got %v and %v, want the ledger's folder, one usage, and no file to delegate", entries, err)
		}
	}
}
