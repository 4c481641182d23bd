//go:build vm

package image

import (
	"testing"

	"github.com/localpath-csi/localpath-csi/pkg/backend/backendtest"
	"github.com/localpath-csi/localpath-csi/pkg/linux"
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
