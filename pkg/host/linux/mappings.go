package linux

import (
	"bytes"
	"iter"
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
			for link := range writableMappings(folder) {
				if id, err := linkedFile(link); err == nil {
					files[id] = true
				}
			}
		}
	}
	return files, err
}

// writableMappings gives a link to each file that a process has mapped shared and for writing.
func writableMappings(process string) iter.Seq[string] {
	return func(yield func(string) bool) {
		maps, _ := os.ReadFile(process + "/maps")
		for line := range bytes.Lines(maps) {
			addresses, rest, _ := bytes.Cut(line, []byte(" "))
			if len(rest) < 4 || rest[1] != 'w' || rest[3] != 's' {
				continue
			}
			// The line's own device is not the one that stat gives on btrfs or an overlay. Its addresses are padded.
			start, end, _ := strings.Cut(string(addresses), "-")
			if !yield(process + "/map_files/" + strings.TrimLeft(start, "0") + "-" + strings.TrimLeft(end, "0")) {
				return
			}
		}
	}
}

// linkedFile follows a link of /proc, and waits for no file server.
func linkedFile(link string) (FileID, error) {
	var x unix.Statx_t
	err := unix.Statx(unix.AT_FDCWD, link, unix.AT_STATX_DONT_SYNC, unix.STATX_INO, &x)
	return FileID{Device: unix.Mkdev(x.Dev_major, x.Dev_minor), Inode: x.Ino}, err
}
