package backup

import (
	"slices"
	"testing"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/restic"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

func TestBlobsAreAsSmallAsTheContentAllows(t *testing.T) {
	const gibi = 1 << 30
	for name, c := range map[string]struct{ size, used, lastBlob, lastBytes, want int64 }{
		"a small database in a large claim": {500 * gibi, 2 * gibi, 0, 0, 64 << 10},
		"not yet measured":                  {500 * gibi, 0, 0, 0, 4 << 20},
		"large from the start":              {100 * gibi, 40 * gibi, 0, 0, 256 << 10},
		"grown":                             {100 * gibi, 60 * gibi, 64 << 10, gibi, 64 << 10},
		"unmeasured after a restart":        {500 * gibi, 0, 64 << 10, gibi, 64 << 10},
		"filled since the last":             {500 * gibi, 200 * gibi, 64 << 10, gibi, 1 << 20},
		"emptied":                           {500 * gibi, gibi, 1 << 20, 200 * gibi, 1 << 20},
		"a tag that someone has changed":    {gibi, gibi, 12345, gibi, 64 << 10},
	} {
		m := &member{}
		m.Like.Size, m.Used = c.size, c.used
		if c.lastBlob > 0 {
			m.points = []point{{blobBytes: c.lastBlob}}
			m.points[0].Bytes = c.lastBytes
		}
		if got := m.chooseBlobBytes(); got != c.want {
			t.Errorf("%s: got %d, want %d", name, got, c.want)
		}
	}
}

func TestASnapshotKeepsTheAccessModesOfItsClaim(t *testing.T) {
	for _, modes := range [][]string{nil, {"ReadWriteMany", "ReadOnlyMany"}} {
		stored := point{Point: volume.Point{AccessModes: modes}}.toSnapshot(restic.ID{}, time.Now())
		if got := pointsOf(volume.Claim{}, []restic.Snapshot{stored})[0].AccessModes; !slices.Equal(got, modes) {
			t.Errorf("got %q, want %q", got, modes)
		}
	}
}
