package testenv

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// DetachLoops has each loop device whose file is below the filesystem's Path detach once it is unused, and gives their
// numbers.
func (f *Filesystem) DetachLoops() (numbers []int) {
	f.t.Helper()
	for _, number := range loopsOf(f.t, f.Path+"/") {
		device, err := os.Open(fmt.Sprint("/dev/loop", number))
		if err != nil {
			continue // it has gone by itself
		}
		// Now that it is open, it cannot pass to another program.
		if strings.HasPrefix(backingFile(loopSysfs(number)), f.Path+"/") {
			err = unix.IoctlSetInt(int(device.Fd()), unix.LOOP_CLR_FD, 0)
			numbers = append(numbers, number)
		}
		device.Close()
		if !errors.Is(err, unix.ENXIO) {
			Must(f.t, err)
		}
	}
	return numbers
}

// NoLoops reports any loop device whose file is at or below path.
func NoLoops(t testing.TB, path string) error {
	t.Helper()
	if numbers := loopsOf(t, path); len(numbers) > 0 {
		return fmt.Errorf("loop%d is still %s", numbers[0], backingFile(loopSysfs(numbers[0])))
	}
	return nil
}

func loopsOf(t testing.TB, prefix string) (numbers []int) {
	t.Helper()
	devices, err := filepath.Glob("/sys/block/loop*")
	Must(t, err)
	for _, device := range devices {
		var number int
		if _, err := fmt.Sscanf(device, "/sys/block/loop%d", &number); err == nil &&
			strings.HasPrefix(backingFile(device), prefix) {
			numbers = append(numbers, number)
		}
	}
	return numbers
}

func loopSysfs(number int) string { return fmt.Sprint("/sys/block/loop", number) }

// backingFile is empty for a device that is no attached loop device.
func backingFile(sysfs string) string {
	file, _ := os.ReadFile(sysfs + "/loop/backing_file")
	return strings.TrimSuffix(string(file), "\n")
}
