//go:build vm

package sanity

import (
	"testing"

	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func TestVMCSISanity(t *testing.T) {
	runSanity(t, testenv.NewFilesystem(t, "xfs", 8<<30, "prjquota"),
		sanityCase{"quota", "mount", map[string]string{"sizeLimit": "hard", "backend": "quota"}},
		sanityCase{"ext4 image", "mount", map[string]string{"sizeLimit": "hard", "backend": "image"}},
	)
}
