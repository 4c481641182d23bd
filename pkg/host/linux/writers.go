package linux

import (
	"bytes"
	"iter"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// FindWriter looks for another process that has a file in the directory open or mapped for writing, by whichever mount.
// It gives the id of one and the file's path as that process has it, or "". It sees the caller's PID namespace.
func (d *Dir) FindWriter() (pid, file string, err error) {
	top, err := d.Stat("")
	if err != nil {
		return "", "", err
	}
	pids, err := listProcesses("/proc")
	for _, pid := range pids {
		if pid == strconv.Itoa(os.Getpid()) {
			continue
		}
		folder := "/proc/" + pid
		for _, link := range slices.AppendSeq(writableDescriptors(folder), writableMappings(folder)) {
			if id, err := linkedFile(link); err != nil || id.Device != top.Device {
				continue
			} else if file, err := os.Readlink(link); err == nil && d.contains(id, file) {
				return pid, file, nil
			}
		}
	}
	return "", "", err
}

// writableDescriptors gives a link to each file that a process has open for writing. A link's mode tells which.
func writableDescriptors(process string) (links []string) {
	descriptors, _ := os.ReadDir(process + "/fd")
	for _, descriptor := range descriptors {
		if info, err := descriptor.Info(); err == nil && info.Mode()&0o200 != 0 {
			links = append(links, process+"/fd/"+descriptor.Name())
		}
	}
	return links
}

// contains reports whether some tail of a path, which may be of another namespace, leads from the directory to a file.
func (d *Dir) contains(file FileID, seenAt string) bool {
	for tail, more := seenAt, true; more; _, tail, more = strings.Cut(tail, "/") {
		parent, err := d.Sub(path.Dir(tail))
		if err != nil {
			continue
		}
		found, err := parent.Stat(path.Base(tail))
		parent.Close()
		if err == nil && found.FileID == file {
			return true
		}
	}
	return false
}

// WritablyMapped lists the files that processes can write to through a mapping, leaving out each process for whose
// /proc/PID/cgroup skip is true. It sees the caller's PID namespace, and passes over a process that ends meanwhile.
func WritablyMapped(skip func(cgroups string) bool) (map[FileID]bool, error) {
	pids, err := listProcesses("/proc")
	files := map[FileID]bool{}
	for _, pid := range pids {
		folder := "/proc/" + pid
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

// listProcesses gives the ids of the processes in a mount of procfs.
func listProcesses(proc string) (pids []string, err error) {
	entries, err := os.ReadDir(proc)
	for _, entry := range entries {
		if strings.Trim(entry.Name(), "0123456789") == "" {
			pids = append(pids, entry.Name())
		}
	}
	return pids, err
}

// linkedFile follows a link of /proc, and waits for no file server.
func linkedFile(link string) (FileID, error) {
	var x unix.Statx_t
	err := unix.Statx(unix.AT_FDCWD, link, unix.AT_STATX_DONT_SYNC, unix.STATX_INO, &x)
	return FileID{Device: unix.Mkdev(x.Dev_major, x.Dev_minor), Inode: x.Ino}, err
}
