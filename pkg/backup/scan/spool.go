package scan

import (
	"crypto/sha256"
	"errors"
	"os"
	"sync"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/restic"
)

// spool keeps blocks in a file that has no name, until it is known which of them the exact pass has.
type spool struct {
	file    *os.File
	reserve func(int64, bool) error

	mu     sync.Mutex
	end    int64
	blocks map[restic.ID]spooled
}

type spooled struct{ offset, length int64 }

func newSpool(dir *linux.Dir, name string, reserve func(int64, bool) error) (*spool, error) {
	file, err := dir.Open(name, os.O_RDWR|os.O_CREATE|os.O_TRUNC)
	if err != nil {
		return nil, err
	}
	return &spool{file: file, reserve: reserve, blocks: map[restic.ID]spooled{}}, dir.Unlink(name)
}

func (s *spool) close() { _ = s.file.Close() }

func (s *spool) has(id restic.ID) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	_, has := s.blocks[id]
	return has
}

func (s *spool) add(id restic.ID, data []byte) error {
	if err := s.reserve(int64(len(data)), false); err != nil {
		return err
	}
	s.mu.Lock()
	at := spooled{s.end, int64(len(data))}
	s.end += at.length
	s.mu.Unlock()
	if _, err := s.file.WriteAt(data, at.offset); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.blocks[id] = at
	return nil
}

func (s *spool) read(id restic.ID, t *tools) ([]byte, error) {
	s.mu.Lock()
	at := s.blocks[id]
	s.mu.Unlock()
	data := t.sized(at.length)
	if _, err := s.file.ReadAt(data, at.offset); err != nil {
		return nil, err
	}
	if sha256.Sum256(data) != id {
		return nil, errors.New("a block reads differently from what was written: check the volume's disk")
	}
	return data, nil
}
