//go:build vm

package linux_test

import (
	"os"
	"testing"

	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func TestVMRAMDisksAreMemory(t *testing.T) {
	// This formats devices that it did not make, so it must be the guest that tests/lab/vm starts.
	if root := testenv.Run(t, "findmnt", "-n", "-o", "FSTYPE,SOURCE", "/"); root != "9p     host\n" {
		testenv.Missing(t, "needs tests/lab/vm, and the root is "+root)
	}
	testenv.Must(t, os.WriteFile("/sys/block/zram0/disksize", []byte("16M"), 0))
	for _, device := range []string{"zram0", "ram0"} {
		dir := testenv.TempDir(t) + "/" + device
		testenv.Must(t, os.Mkdir(dir, 0o755))
		testenv.Run(t, "mkfs.ext4", "-q", "/dev/"+device)
		testenv.Run(t, "mount", "/dev/"+device, dir)
		wantMemory(t, dir, "the RAM disk "+device)
	}
}
