//go:build vm

package engine

import (
	"fmt"
	"strings"
	"sync"
	"testing"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

var quotaClass = []string{"sizeLimit", "hard", "backend", "quota"}

func TestVMRacingQuotasTakeExactlyWhatFits(t *testing.T) {
	raceForRoom(t, testenv.NewFilesystem(t, "xfs", 512*mebibyte, "prjquota").Path, quotaClass)
}

func TestVMFiftyQuotaVolumesGetFiftyProjects(t *testing.T) {
	for _, fstype := range []string{"xfs", "ext4"} {
		n := startNode(t, testenv.NewFilesystem(t, fstype, 512*mebibyte, "prjquota").Path+"/disk")
		var callers sync.WaitGroup
		for i := range 50 {
			callers.Go(func() {
				if _, err := n.tryCreate(fmt.Sprint("v", i), 4*mebibyte, quotaClass...); err != nil {
					t.Error(err)
				}
			})
		}
		callers.Wait()
		n.restart()
		volumes, projects := n.List(), map[uint32]bool{}
		testenv.Fill(t, n.mount(volumes[0], "full"))
		for i, v := range volumes {
			projects[v.Project] = true
			usage, err := n.Stats(v.ID, n.mount(v, v.Name))
			if full := usage.Bytes.Available < 64<<10; err != nil || v.Backend != volume.Quota ||
				usage.Bytes.Total != 4*mebibyte ||
				full != (i == 0) || (i > 0 && usage.Bytes.Available < 4*mebibyte-64<<10) {
				t.Errorf("%s volume %d has backend %s and %+v: %v", fstype, i, v.Backend, usage.Bytes, err)
			}
		}
		if len(projects) != 50 {
			t.Errorf("%s: %d projects", fstype, len(projects))
		}
		if size, err := n.Grow(volumes[0].ID, n.target("full"), SizeRange{Required: 8 * mebibyte}); err != nil ||
			size != 8*mebibyte {
			t.Fatalf("grew to %d: %v", size, err)
		}
		testenv.Write(t, n.target("full/more"), string(make([]byte, 3*mebibyte)))
	}
}

func TestVMCopiesKeepTheirInstantBetweenQuotasAndDirectories(t *testing.T) {
	for _, fstype := range []string{"xfs", "ext4"} {
		copiesBetweenKinds(t, testenv.NewFilesystem(t, fstype, 512*mebibyte, "prjquota").Path+"/disk", nil, quotaClass)
	}
}

func TestVMASnapshotLeavesAQuotaItsUnusedRoom(t *testing.T) {
	for _, fstype := range []string{"xfs", "ext4"} {
		n := newNode(t, testenv.NewFilesystem(t, fstype, 320*mebibyte, "prjquota").Path+"/disk")
		n.options.KeepFreePercent = new(int64(0))
		n.restart()
		v, err := n.tryCreate("v", n.hardCapacity().Largest-12*mebibyte, quotaClass...)
		testenv.Must(t, err)
		n.put(v, strings.Repeat("x", 8*mebibyte))
		n.snapshotOf(v, "fits")
		_, err = n.trySnapshot("does-not", v)
		wantError(t, err, volume.ErrRefused, "no room")
	}
}
