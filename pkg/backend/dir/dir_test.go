package dir

import (
	"testing"

	"github.com/localpath-csi/localpath-csi/pkg/backend/backendtest"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func TestBackend(t *testing.T) {
	backendtest.Run(t, backendtest.Subject{
		Backend: Backend{}, Like: volume.Volume{Backend: volume.Dir, Size: 1 << 20},
		Disk: testenv.NewFilesystem(t, "ext4", 64<<20).Path,
	})
}
