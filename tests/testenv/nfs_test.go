//go:build vm

package testenv_test

import (
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

// Other tests prove nothing unless root is squashed, clients have their own caches, and a hang holds.
func TestVMNFSIsAsTestsAssume(t *testing.T) {
	server := testenv.NewNFS(t, "root_squash")
	old, one, two := server.Mount("3"), server.Mount("4.2"), server.Mount("4.2")
	testenv.Write(t, one.Path+"/file", "one")
	testenv.WantFile(t, two.Path+"/file", "one")
	testenv.WantFile(t, old.Path+"/file", "one")
	var stat unix.Stat_t
	if testenv.Must(t, unix.Stat(server.Folder+"/file", &stat)); stat.Uid != testenv.Nobody {
		t.Errorf("root's file belongs to %d", stat.Uid)
	}
	lock := func(c *testenv.NFSClient) error {
		file, err := os.OpenFile(c.Path+"/file", os.O_RDWR, 0)
		testenv.Must(t, err)
		t.Cleanup(func() { _ = file.Close() })
		return unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB)
	}
	if testenv.Must(t, lock(one)); lock(two) == nil {
		t.Error("two clients hold one lock")
	}

	server.Hang()
	made := make(chan error, 1)
	go func() { made <- os.Mkdir(one.Path+"/directory", 0o755) }()
	select {
	case err := <-made:
		server.Resume()
		t.Fatalf("a hung server answered: %v", err)
	case <-time.After(300 * time.Millisecond):
	}
	server.Resume()
	testenv.Must(t, <-made)
}
