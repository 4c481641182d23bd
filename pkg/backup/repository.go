package backup

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path"
	"strings"

	"github.com/localpath-csi/localpath-csi/pkg/backup/scan"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/restic"
	"github.com/localpath-csi/localpath-csi/pkg/restic/storage"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	// LocalRepository is the folder of a volume's History that has its scheduled snapshots.
	LocalRepository = "snapshots"
	// LocalPassword opens that. It need not be secret, since the volume lies beside it.
	LocalPassword = "localpath"
)

// member is a Member in the worker.
type member struct {
	Member
	repository *restic.Repository
	lock       *restic.Lock
	scan       *scan.Scan
	points     []point // as they were read, and then with the new one
}

func (m *member) unlock() {
	if m.lock != nil {
		m.lock.Unlock()
		m.lock = nil
	}
}

func (w *worker) isLocal() bool { return w.Keeping == volume.Snapshots }

func (w *worker) openRemote(ctx context.Context) (_ storage.Storage, err error) {
	if w.remote == nil {
		w.remote, err = storage.Open(ctx, w.Remote, w.HostRoot)
	}
	return w.remote, err
}

func (w *worker) storageOf(ctx context.Context, m *member) (storage.Storage, error) {
	if w.isLocal() {
		root, err := os.OpenRoot(linux.ProcPath(m.History.Fd()))
		if err != nil {
			return nil, err
		}
		return reserving{storage.NewFolder(root, "the volume's disk").Sub(LocalRepository), m.Reserve}, nil
	}
	for _, name := range []string{m.Claim.Namespace, m.Claim.Name} {
		if name == "" || strings.HasPrefix(name, ".") || m.Claim.Check() != nil {
			return nil, volume.ErrInvalid.Errorf("%q is no claim's name", m.Claim)
		}
	}
	remote, err := w.openRemote(ctx)
	if err != nil {
		return nil, err
	}
	return remote.Sub(path.Join(m.Claim.Namespace, m.Claim.Name)), nil
}

// reserving asks for room before it stores a pack. The other files are small, and a prune must be able to write them.
type reserving struct {
	storage.Storage
	reserve func(int64, bool) error
}

func (s reserving) Put(ctx context.Context, name string, data []byte) error {
	if strings.HasPrefix(name, "data/") {
		if err := s.reserve(int64(len(data)), false); err != nil {
			return err
		}
	}
	return s.Storage.Put(ctx, name, data)
}

func (w *worker) password() string {
	if w.isLocal() {
		return LocalPassword
	}
	return w.Remote.Password
}

// open opens a member's repository and reads its points. damage has an error for each that cannot be read.
func (w *worker) open(ctx context.Context, m *member) (damage []error, err error) {
	s, err := w.storageOf(ctx, m)
	if err != nil {
		return nil, err
	}
	m.repository, err = restic.Open(ctx, s, w.password())
	if errors.Is(err, restic.ErrWrongPassword) {
		return nil, fmt.Errorf("%w: correct RESTIC_PASSWORD in the Secret", err)
	}
	if err != nil {
		return nil, err
	}
	return m.readPoints(ctx)
}

func (m *member) readPoints(ctx context.Context) (damage []error, err error) {
	snapshots, damage, err := m.repository.Snapshots(ctx)
	m.points = pointsOf(m.Claim, snapshots)
	return damage, err
}
