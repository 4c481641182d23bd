package linux

import (
	"runtime"
	"strings"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

// withoutCall runs work on a thread where a system call does nothing and answers errno, as on an older kernel.
func withoutCall(t testing.TB, call uint32, errno unix.Errno, work func() error) error {
	t.Helper()
	filter := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS}, // the call's number
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: call, Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO | uint32(errno)},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW},
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	var result error
	installed := make(chan error)
	go func() {
		runtime.LockOSThread() // no other goroutine may get this thread
		err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
		_, _, failed := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER,
			0, uintptr(unsafe.Pointer(&program)))
		if failed != 0 {
			err = failed
		} else {
			result = work()
		}
		installed <- err
	}()
	testenv.Must(t, <-installed)
	return result
}

func TestCheckKernelNamesWhatIsMissing(t *testing.T) {
	testenv.Must(t, CheckKernel())
	for _, c := range []struct {
		call  uint32
		errno unix.Errno
		want  string
	}{
		{unix.SYS_OPENAT2, unix.ENOSYS, "lacks openat2: boot it with Linux 5.10"},
		{unix.SYS_OPEN_TREE, unix.ENOSYS, "lacks open_tree:"},
		{unix.SYS_MOVE_MOUNT, unix.ENOSYS, "lacks move_mount:"},
		{unix.SYS_STATX, 0, "lacks mount ids in statx:"}, // Linux 5.6 and 5.7 succeed, and leave them out
	} {
		if err := withoutCall(t, c.call, c.errno, CheckKernel); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("got %v, want %q", err, c.want)
		}
	}
	for _, replaceable := range []uint32{unix.SYS_MOUNT_SETATTR, unix.SYS_QUOTACTL_FD} {
		testenv.Must(t, withoutCall(t, replaceable, unix.ENOSYS, CheckKernel))
	}
}
