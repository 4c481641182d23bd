package linux

import (
	"errors"
	"fmt"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func TestALoopDeviceIsTunedThoughSysfsIsReadOnly(t *testing.T) {
	testenv.NeedRoot(t)
	file, err := os.Create(testenv.TempDir(t) + "/image")
	testenv.Must(t, err)
	defer file.Close()
	testenv.Must(t, file.Truncate(1<<20))
	loop, err := AttachLoop(file, LoopOptions{})
	testenv.Must(t, err)
	defer func() { testenv.Must(t, loop.Detach()) }()

	setting := loopSysfs(loop.Number, "queue/read_ahead_kb")
	testenv.Must(t, inScratchNamespace(func() error {
		if err := unix.Mount("", "/sys", "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY, ""); err != nil {
			return err
		}
		if err := os.WriteFile(setting, []byte("8"), 0); !errors.Is(err, unix.EROFS) {
			return fmt.Errorf("a plain write is not refused as read-only: %w", err)
		}
		return writeSysfs(setting, "44")
	}))
	testenv.WantFile(t, setting, "44\n")
}
