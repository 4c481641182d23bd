package backendtest

import (
	"io"
	"os"
	"testing"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func keepsToItsSize(t *testing.T, s Subject) {
	v, neighbour := s.New(t), s.New(t)
	target, size := v.Mount(0), v.Volume.Size
	testenv.Must(t, v.write(target, "kept"))
	taken := v.wantRoom(target, size, 0)
	testenv.Must(t, neighbour.write(neighbour.Mount(0), string(make([]byte, mebibyte))))

	err := s.Backend.Grow(v.Data, 2*size)
	if cannot := s.Backend.CanGrow(v.Volume); cannot != nil {
		t.Log("it cannot grow here, which must leave it as it was: ", cannot)
		if err == nil {
			t.Error("it grew")
		}
	} else {
		testenv.Must(t, err)
		testenv.Must(t, s.Backend.Grow(v.Data, 2*size))
		size *= 2
		v.Volume.Size = size
		v.wantRoom(target, size, taken)
	}
	v.Unmount(target)
	target = v.Mount(0)
	v.wantText(target, "kept")
	v.wantShownSize(target, size)
}

// wantRoom fills a hard volume that already holds taken bytes, and gives what it holds then.
func (v *Volume) wantRoom(target string, size, taken int64) int64 {
	v.t.Helper()
	v.wantShownSize(target, size)
	if !v.Volume.Hard() || v.Volume.Block {
		return 0
	}
	taken += testenv.Fill(v.t, target)
	if taken > size || taken < size*3/4 {
		v.t.Errorf("a volume of %d bytes took %d", size, taken)
	}
	return taken
}

func (v *Volume) wantShownSize(target string, size int64) {
	v.t.Helper()
	switch {
	case v.Volume.Block:
		device, err := os.Open(target)
		testenv.Must(v.t, err)
		defer device.Close()
		if length, err := device.Seek(0, io.SeekEnd); length != size {
			v.t.Errorf("the device has %d bytes (%v), want %d", length, err, size)
		}
	case v.Volume.Hard():
		if space, err := linux.SpaceAt(target); space.Total > size || space.Total < size*4/5 {
			v.t.Errorf("df shows %d bytes (%v), want about %d", space.Total, err, size)
		}
	}
}
