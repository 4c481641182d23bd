package linux

import (
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
)

func TestUnlockFreesALockThatAChildStillShares(t *testing.T) {
	open := func(name string) *os.File {
		file, err := os.Create(name)
		if err != nil {
			t.Fatal(err)
		}
		return file
	}
	name := filepath.Join(t.TempDir(), "lock")
	first, second := open(name), open(name)
	defer Unlock(second)
	if err := Lock(first, 0); err != nil {
		t.Fatal(err)
	}
	shared, err := unix.Dup(int(first.Fd())) // as a fork does
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = unix.Close(shared) }()
	Unlock(first)
	if err := Lock(second, 0); err != nil {
		t.Fatalf("the lock is still held: %v", err)
	}
}
