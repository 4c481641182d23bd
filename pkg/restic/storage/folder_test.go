package storage_test

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/restic/storage"
	"github.com/localpath-csi/localpath-csi/tests/s3test"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func markedFolder(t *testing.T) storage.Config {
	dir := t.TempDir()
	testenv.Write(t, filepath.Join(dir, storage.Marker), "")
	return storage.Config{Repository: dir, Password: s3test.Password}
}

func TestAFolderIsPrivateAndClearsItsLeftovers(t *testing.T) {
	c := markedFolder(t)
	repo, long := filepath.Join(c.Repository, "claim"), time.Now().Add(-2*time.Hour)
	for _, name := range []string{".put-old", ".put-new"} {
		testenv.Write(t, filepath.Join(repo, "tmp", name), "half")
	}
	testenv.Must(t, os.Chtimes(filepath.Join(repo, "tmp/.put-old"), long, long))
	store := open(t, c).Sub("claim")
	testenv.Must(t, store.Put(t.Context(), "config", []byte("a")))
	testenv.Must(t, testenv.Holds(repo, "config", "data", "index", "keys", "locks", "snapshots", "tmp"))
	testenv.Must(t, testenv.Holds(filepath.Join(repo, "tmp"), ".put-new"))
	wantFiles(t, store, "", "config=1")
	for name, want := range map[string]os.FileMode{"config": 0o600, "keys": 0o700} {
		if info, err := os.Stat(filepath.Join(repo, name)); err != nil || info.Mode().Perm() != want {
			t.Errorf("%s is %v: %v", name, info, err)
		}
	}
	testenv.Must(t, os.Remove(filepath.Join(repo, "locks")))
	testenv.Must(t, store.Put(t.Context(), "locks/a", nil))
}

func TestAnAbsentMountGetsNothing(t *testing.T) {
	host := testenv.TempDir(t)
	testenv.Must(t, os.MkdirAll(filepath.Join(host, "mnt/nas"), 0o755))
	testenv.Must(t, os.Symlink("/mnt/nas", filepath.Join(host, "link")))
	try := func(name string) error {
		_, err := storage.Open(t.Context(), storage.Config{Repository: name}, host)
		return err
	}
	wantFailure(t, try("/mnt/nas"), "touch /mnt/nas/.localpath-backups")
	wantFailure(t, try("/mnt/nas/backups"), "does not exist on this node: mount it")
	testenv.Must(t, testenv.Holds(filepath.Join(host, "mnt/nas")))

	testenv.Write(t, filepath.Join(host, "mnt/nas", storage.Marker), "")
	testenv.Must(t, try("/link"))

	testenv.NeedRoot(t)
	testenv.MountMemory(t, "tmpfs", filepath.Join(host, "disk"))
	testenv.Must(t, try("/disk"))
	wantFailure(t, try("/disk/backups"), "does not exist")

	testenv.NeedProgram(t, "bindfs")
	share := testenv.TempDir(t)
	testenv.Must(t, os.Remove(filepath.Join(host, "mnt/nas", storage.Marker)))
	testenv.Run(t, "bindfs", share, filepath.Join(host, "mnt/nas"))
	wantFailure(t, try("/mnt/nas/a/b"), "does not exist")
	_, err := storage.Open(t.Context(), storage.Config{Repository: "/mnt/nas/reader", ReadOnly: true}, host)
	wantFailure(t, err, "does not exist")
	testenv.Must(t, try("/mnt/nas/backups"))
	testenv.Must(t, testenv.Holds(share, "backups"))
}

func TestAFolderThatHasGoneIsNotEmpty(t *testing.T) {
	c := markedFolder(t)
	store := open(t, c)
	testenv.Must(t, os.RemoveAll(c.Repository))
	_, err := store.Get(t.Context(), "config", 10)
	wantFailure(t, err, "has gone")
	wantFailure(t, store.List(t.Context(), "snapshots", nil), "has gone")
	wantFailure(t, store.Put(t.Context(), "config", nil), "cannot write")
}

func TestAFolderSurvivesAPowerCutAndAFullDisk(t *testing.T) {
	disk := testenv.NewFilesystemInMemory(t, "ext4", 32<<20)
	root, err := os.OpenRoot(disk.Path)
	testenv.Must(t, err)
	store := storage.NewFolder(root, disk.Path).Sub("ns/claim")
	testenv.Must(t, store.Put(t.Context(), "data/ab/kept", []byte("whole")))
	wantFailure(t, store.Put(t.Context(), "data/ab/kept", make([]byte, 40<<20)), "no space left")
	testenv.Must(t, testenv.Holds(filepath.Join(disk.Path, "ns/claim/tmp")))
	testenv.Must(t, store.Put(t.Context(), "locks/gone", nil))
	testenv.Must(t, store.Put(t.Context(), "data/cd/last", []byte("whole")))
	testenv.Must(t, store.Remove(t.Context(), "locks/gone"))
	testenv.Must(t, disk.CutPower())
	testenv.Must(t, root.Close())
	disk.PowerOn()
	wantFiles(t, open(t, storage.Config{Repository: disk.Path}), "ns",
		"ns/claim/data/ab/kept=5", "ns/claim/data/cd/last=5")
}
