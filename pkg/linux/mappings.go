package linux

import (
	"bytes"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// WritablyMapped lists the files that processes can write to through a mapping, leaving out each process for whose
// /proc/PID/cgroup skip is true. It sees the caller's PID namespace, and passes over a process that ends meanwhile.
func WritablyMapped(skip func(cgroups string) bool) (map[FileID]bool, error) {
	processes, err := os.ReadDir("/proc")
	files := map[FileID]bool{}
	for _, process := range processes {
		if _, err := strconv.Atoi(process.Name()); err != nil {
			continue
		}
		folder := "/proc/" + process.Name()
		if cgroups, err := os.ReadFile(folder + "/cgroup"); err == nil && !skip(string(cgroups)) {
			addWritablyMapped(files, folder)
		}
	}
	return files, err
}

func addWritablyMapped(files map[FileID]bool, process string) {
	maps, _ := os.ReadFile(process + "/maps")
	for line := range bytes.Lines(maps) {
		addresses, rest, _ := bytes.Cut(line, []byte(" "))
		if len(rest) < 4 || rest[1] != 'w' || rest[3] != 's' {
			continue
		}
		// The line's own device is not the one that stat gives on btrfs or an overlay. Its addresses are padded.
		start, end, _ := strings.Cut(string(addresses), "-")
		link := process + "/map_files/" + strings.TrimLeft(start, "0") + "-" + strings.TrimLeft(end, "0")
		var x unix.Statx_t
		if unix.Statx(unix.AT_FDCWD, link, unix.AT_STATX_DONT_SYNC, unix.STATX_INO, &x) == nil {
			files[FileID{Device: unix.Mkdev(x.Dev_major, x.Dev_minor), Inode: x.Ino}] = true
		}
	}
}
