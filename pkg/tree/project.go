package tree

import (
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
)

// SetProject puts a directory that nothing writes to, and the files and directories in it, in a project.
// The top comes last, so that it shows whether all is done. The kernel cannot move links or other special files.
func SetProject(top *linux.Dir, project uint32) error {
	if err := walkTree(top.Fd(), ".", projectSetter(project)); err != nil {
		return fmt.Errorf("put %s in project %d: %w", top.Path(""), project, err)
	}
	return top.SetProject(project)
}

type projectSetter uint32

func (p projectSetter) entry(dirfd int, name string) (bool, error) {
	var stat unix.Stat_t
	if err := unix.Fstatat(dirfd, name, &stat, unix.AT_SYMLINK_NOFOLLOW); err != nil {
		return false, err
	}
	kind := stat.Mode & unix.S_IFMT
	if name == "." || (kind != unix.S_IFDIR && kind != unix.S_IFREG) {
		return name == ".", nil
	}
	fd, err := unix.Openat2(dirfd, name, &unix.OpenHow{
		Flags:   unix.O_RDONLY | unix.O_NONBLOCK | unix.O_CLOEXEC,
		Resolve: unix.RESOLVE_NO_SYMLINKS | unix.RESOLVE_NO_XDEV,
	})
	if err != nil {
		return false, unlessChanged(err)
	}
	defer func() { _ = unix.Close(fd) }()
	return kind == unix.S_IFDIR, linux.SetProject(fd, uint32(p), kind == unix.S_IFDIR)
}

func (projectSetter) left(_ int, _ string, cause error) error { return unlessChanged(cause) }
