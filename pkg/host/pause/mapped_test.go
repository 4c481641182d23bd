package pause

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

// mapForEver is the whole life of a process that maps a file for writing.
func mapForEver(name string) error {
	fd, err := unix.Open(name, unix.O_RDWR, 0)
	if err == nil {
		_, err = unix.Mmap(fd, 0, 1, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	}
	fmt.Println(err)
	for err == nil || errors.Is(err, unix.EINTR) {
		err = unix.Pause()
	}
	return err
}

func TestAMappingCountsUnlessItIsAPausedPods(t *testing.T) {
	onEachVersion(t, func(t *testing.T, n *node) {
		name := testenv.TempDir(t) + "/file"
		testenv.Write(t, name, "x")
		file, err := linux.StatPath(name)
		must(t, err)
		mapper := exec.Command(os.Args[0], "mapper", name)
		out, err := mapper.StdoutPipe()
		must(t, errors.Join(err, mapper.Start()))
		defer func() { _, _ = mapper.Process.Kill(), mapper.Wait() }()
		_, err = bufio.NewReader(out).ReadString('\n')
		must(t, err)
		n.join(groupA+"/container", mapper.Process.Pid)
		for paused, want := range map[string]bool{uidA: false, uidB: true} {
			if mapped, err := MappedByOthers(mountsOf(paused)); err != nil || mapped[file.FileID] != want {
				t.Errorf("with pod %s paused the file counts: %t, %v", paused, !want, err)
			}
		}
	})
}
