package engine

import (
	"errors"
	"fmt"
	"testing"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func TestFitForetellsCreate(t *testing.T) {
	// Each size is a percentage of the larger disk's room. The other disk has half as much.
	for _, c := range []struct {
		sizes []int64
		fit   bool
	}{
		{[]int64{90, 40}, true},
		{[]int64{40, 90}, false},
		{[]int64{60, 60}, false},
		{[]int64{40, 40, 40}, true},
	} {
		t.Run(fmt.Sprint(c.sizes), func(t *testing.T) {
			n := startNode(t, testenv.NewFilesystem(t, "ext4", 256*mebibyte).Path,
				testenv.NewFilesystem(t, "ext4", 128*mebibyte).Path)
			var needs []PendingVolume
			for i, percent := range c.sizes {
				size := n.hardCapacity().Largest * percent / 100
				needs = append(needs, PendingVolume{
					Name: fmt.Sprint("v", i), Size: size, Class: volume.Class{Hard: true},
				})
			}
			if got := n.Fit(needs); got != c.fit {
				t.Errorf("Fit gives %v", got)
			}
			var failed error
			for _, need := range needs {
				_, err := n.tryCreate(need.Name, need.Size, hard...)
				failed = errors.Join(failed, err)
			}
			if (failed == nil) != c.fit || n.Fit(needs) != c.fit {
				t.Errorf("Create gives %v, and then Fit gives %v", failed, n.Fit(needs))
			}
		})
	}
}
