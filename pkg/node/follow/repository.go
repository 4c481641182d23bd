package follow

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"path"
	"regexp"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/backup"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// The names in a repository are restic's.
const (
	configFile, keysDir, snapshotsDir = "config", "keys", "snapshots"

	maxKeyBytes = 16 << 10
	maxKeys     = 16
)

var resticName = regexp.MustCompile(`^[0-9a-f]{64}$`)

// readRepository gives nil if a history folder has none.
func readRepository(history *linux.Dir) (*nodeapi.Repository, error) {
	config, err := history.ReadFile(path.Join(backup.LocalRepository, configFile), maxKeyBytes)
	if err != nil {
		return nil, linux.IgnoreMissing(err)
	}
	keys, err := history.Sub(path.Join(backup.LocalRepository, keysDir))
	if err != nil {
		return nil, err
	}
	defer keys.Close()
	r := &nodeapi.Repository{Config: config, Keys: map[string][]byte{}}
	names, err := keys.Names()
	for _, name := range names {
		if err == nil && resticName.MatchString(name) {
			r.Keys[name], err = keys.ReadFile(name, maxKeyBytes)
		}
	}
	return r, err
}

func checkRepository(r *nodeapi.Repository) error {
	valid := len(r.Config) > 0 && len(r.Config) <= maxKeyBytes && len(r.Keys) > 0 && len(r.Keys) <= maxKeys
	for name, key := range r.Keys {
		valid = valid && resticName.MatchString(name) && len(key) <= maxKeyBytes
	}
	if !valid {
		return volume.ErrInvalid.Errorf("the repository of scheduled snapshots has a damaged config or key")
	}
	return nil
}

// hasRepository reports whether a history folder has one that r can be merged into, and fails if it has another.
// A config is sealed and random, so only a node that has had the repository knows it.
func hasRepository(history *linux.Dir, r *nodeapi.Repository) (bool, error) {
	own, err := readRepository(history)
	if err == nil && own != nil && !bytes.Equal(own.Config, r.Config) {
		err = volume.ErrRefused.Errorf("the volume has begun other scheduled snapshots on its new node")
	}
	return own != nil, err
}

// seed durably makes an empty repository with the keys of r. Its config comes last, since that says that it exists.
func seed(history *linux.Dir, r *nodeapi.Repository) error {
	repository, err := history.EnsureSub(backup.LocalRepository, 0o700)
	if err != nil {
		return err
	}
	defer repository.Close()
	keys, err := repository.EnsureSub(keysDir, 0o700)
	if err != nil {
		return err
	}
	defer keys.Close()
	left, err := keys.Names() // by a creation that was cut short
	for _, name := range left {
		err = cmp.Or(err, keys.Unlink(name))
	}
	for name, key := range r.Keys {
		err = cmp.Or(err, keys.ReplaceFile(name, key))
	}
	if err != nil {
		return err
	}
	return repository.ReplaceFile(configFile, r.Config)
}

// unseed erases a repository that has had nothing but its keys.
func unseed(ctx context.Context, history *linux.Dir) error {
	if filled, err := history.Has(path.Join(backup.LocalRepository, snapshotsDir)); filled || err != nil {
		return err
	}
	return backup.EraseSnapshots(ctx, history)
}

// merge durably links a draft's files into the volume's repository. It goes in the order in which a run writes them, so
// the repository is whole wherever it stops.
func merge(history *linux.Dir, draft string) error {
	root, err := os.OpenRoot(linux.ProcPath(history.Fd()))
	if err != nil {
		return err
	}
	defer func() { _ = root.Close() }()
	for _, kind := range []string{"data", "damaged", "index", snapshotsDir} {
		err := linkAll(root, path.Join(draft, kind), path.Join(backup.LocalRepository, kind))
		if err = cmp.Or(err, history.SyncFilesystem()); err != nil {
			return err
		}
	}
	return nil
}

func linkAll(root *os.Root, from, to string) error {
	if found, err := root.Lstat(from); err != nil || !found.IsDir() {
		return linux.IgnoreMissing(err)
	}
	return fs.WalkDir(root.FS(), from, func(name string, entry fs.DirEntry, err error) error {
		target := to + name[len(from):]
		switch {
		case err != nil:
		case entry.IsDir():
			err = root.MkdirAll(target, 0o700)
		case entry.Type().IsRegular() && resticName.MatchString(entry.Name()):
			if err = root.Link(name, target); errors.Is(err, fs.ErrExist) { // its name is the hash of its content
				return nil
			}
		}
		return err
	})
}
