package testenv

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"
)

// InMemory reports whether a folder is on tmpfs, where the driver makes no volumes unless it is told to.
func InMemory(t testing.TB, dir string) bool {
	t.Helper()
	var s unix.Statfs_t
	Must(t, unix.Statfs(dir, &s))
	return s.Type == unix.TMPFS_MAGIC
}

// tempParent avoids a /tmp that is in memory, where the machine has another place.
func tempParent(t testing.TB) string {
	t.Helper()
	if InMemory(t, os.TempDir()) && unix.Access("/var/tmp", unix.W_OK) == nil {
		return "/var/tmp"
	}
	return os.TempDir()
}

// MountMemory mounts an empty "tmpfs" or "ramfs" on a new folder below a TempDir, and gives that folder.
func MountMemory(t testing.TB, fstype, dir string) string {
	t.Helper()
	NeedRoot(t)
	Must(t, os.MkdirAll(dir, 0o755))
	Must(t, unix.Mount(fstype, dir, fstype, 0, ""))
	return dir
}

// MountOverlay mounts an overlay whose upper layer is in the folder layers, and gives its path.
func MountOverlay(t testing.TB, layers string) string {
	t.Helper()
	NeedRoot(t)
	lower, merged := TempDir(t), TempDir(t)+"/merged"
	for _, dir := range []string{layers + "/upper", layers + "/work", merged} {
		Must(t, os.Mkdir(dir, 0o755))
	}
	Must(t, unix.Mount("overlay", merged, "overlay",
		0, "lowerdir="+lower+",upperdir="+layers+"/upper,workdir="+layers+"/work"))
	return merged
}
