package engine

import (
	"testing"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/backend/builtin"
	"github.com/localpath-csi/localpath-csi/pkg/backend/dir"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

// addedBackend stands for one that only Options.Backends knows of.
type addedBackend struct{ dir.Backend }

func (addedBackend) Traits() backend.Traits { return backend.Traits{Name: "added"} }

func (addedBackend) Accepts(_ *linux.Dir, class volume.Class) (bool, error) { return class.Hard, nil }

func startWithAddedBackend(t *testing.T) *node {
	n := newNode(t)
	n.options.Backends, n.options.KeepFreePercent = backend.Set{dir.Backend{}, addedBackend{}}, new(int64(0))
	n.restart()
	return n
}

func TestABackendNeedsOnlyToBeInTheOptions(t *testing.T) {
	n := startWithAddedBackend(t)
	v := n.create("v", hard...)
	n.restart()
	if reserved := n.Disks()[0].Reserved; v.Backend != "added" || reserved != v.Size {
		t.Fatalf("its backend is %s, and it reserves %d bytes", v.Backend, reserved)
	}
	restored, err := n.tryCopy("restored", n.snapshotOf(v, "s"), 0)
	testenv.Must(t, err)
	testenv.WantFile(t, restored.HostPath()+"/data", "v")
}

func TestAVolumeOfAnUnknownBackendStaysInTheTrash(t *testing.T) {
	n := startWithAddedBackend(t)
	v := n.create("v", "sizeLimit", "hard", "archiveOnDelete", "true")
	testenv.Must(t, n.Delete(v.ID))
	known := n.options.Backends
	n.options.Backends = builtin.All()
	n.restart()
	_, err := n.Restore(t.Context(), v.ID)
	wantError(t, err, volume.ErrRefused, `no backend "added"`)
	n.options.Backends = known
	n.restart()
	restored, err := n.Restore(t.Context(), v.ID)
	testenv.Must(t, err)
	n.wantIntact(restored)
}
