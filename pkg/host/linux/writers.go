package linux

import (
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
)

// FindWriter looks for another process that has a file in the directory open or mapped for writing, by whichever mount.
// It gives the id of one and the file's path as that process has it, or "". It sees the caller's PID namespace.
func (d *Dir) FindWriter() (pid, file string, err error) {
	top, err := d.Stat("")
	if err != nil {
		return "", "", err
	}
	processes, err := os.ReadDir("/proc")
	for _, process := range processes {
		if id, err := strconv.Atoi(process.Name()); err != nil || id == os.Getpid() {
			continue
		}
		folder := "/proc/" + process.Name()
		for _, link := range slices.AppendSeq(writableDescriptors(folder), writableMappings(folder)) {
			if id, err := linkedFile(link); err != nil || id.Device != top.Device {
				continue
			} else if file, err := os.Readlink(link); err == nil && d.holds(id, file) {
				return process.Name(), file, nil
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

// holds reports whether some tail of a path, which may be of another namespace, leads from the directory to a file.
func (d *Dir) holds(file FileID, seenAt string) bool {
	for tail, more := seenAt, true; more; _, tail, more = strings.Cut(tail, "/") {
		parent, err := d.Sub(path.Dir(tail))
		if err != nil {
			continue
		}
		found, err := parent.Stat(path.Base(tail))
		if parent.Close(); err == nil && found.FileID == file {
			return true
		}
	}
	return false
}
