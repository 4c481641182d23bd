//go:build vm

package image

import (
	"context"
	"strings"
	"testing"

	"github.com/localpath-csi/localpath-csi/pkg/backend/backendtest"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func TestVMExt4GrowsOnline(t *testing.T) {
	if !linux.CanGrowExt4() {
		t.Fatal("this needs CAP_SYS_RESOURCE")
	}
	backendtest.Run(t, subject(t, volume.Volume{Size: 48 << 20}, 512<<20))

	v := subject(t, volume.Volume{Size: 1 << 30}, 3<<30).New(t)
	target := v.Mount(0)
	testenv.Write(t, target+"/file", "kept")
	testenv.Must(t, Backend{}.Grow(v.Data, 2<<30))
	if space, err := linux.SpaceAt(target); space.Available < 2<<30*93/100 {
		t.Errorf("%d bytes of 2 GiB are usable: %v", space.Available, err)
	}
	wantAllocated(t, v)
	testenv.WantFile(t, target+"/file", "kept")
}

// An earlier release left the features to mkfs, whose defaults in Debian 12 and 13 these are.
func TestVMAnImageWithOtherFeaturesMountsOrNamesTheKernelThatItNeeds(t *testing.T) {
	s := subject(t, volume.Volume{Size: xfs.limits.MinSize}, 1<<30)
	for name, c := range map[string]struct {
		format format
		args   []string
		advice string // on the kernel of `make oldkernel`
	}{
		"ext4 of Debian 13": {ext4, []string{"-O", "orphan_file,metadata_csum_seed"}, ""},
		"xfs of Debian 12":  {xfs, []string{"-f", "-m", "bigtime=1,inobtcount=1"}, ""},
		"xfs of Debian 13":  {xfs, []string{"-f", "-m", "rmapbt=1", "-i", "nrext64=1"}, "boot it with 5.19 or later"},
	} {
		t.Run(name, func(t *testing.T) {
			s.Like.FSType = c.format.name
			v := s.New(t)
			file, err := lock(v.Data)
			testenv.Must(t, err)
			c.format.featureArgs = func(context.Context) []string { return c.args }
			err = c.format.make(t.Context(), file)
			linux.Unlock(file)
			testenv.Must(t, err)
			if c.advice == "" || !strings.HasPrefix(linux.KernelRelease(), "5.10.") {
				testenv.Write(t, v.Mount(0)+"/file", "written")
			} else if err := (Backend{}).Mount(v.Data, testenv.TempDir(t), 0); err == nil ||
				!strings.Contains(err.Error(), c.advice) {
				t.Errorf("got %v", err)
			}
		})
	}
}
