// Package nodestate is the little that a node remembers apart from its disks: which disk belongs at which path,
// which mounts are the driver's, and which volumes are not in use yet.
package nodestate

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/stored"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	disksFile     = "disks.json"
	formatVersion = 1
	maxFileBytes  = 1 << 20
	lockTimeout   = 2 * time.Second
)

// State is an open state folder, locked against other drivers. It is safe for concurrent use.
type State struct {
	dir, mounts, fresh *linux.Dir
	lock               *os.File
	clearing           atomic.Int64 // calls of ClearNew that run, or whose sync has failed
	membership         sync.Mutex

	mu      sync.Mutex
	known   knownDisks
	written []byte // disksFile, which may have fields of a later release
}

type knownDisks struct {
	Format int                      `json:"format"`
	Disks  map[string]volume.DiskID `json:"disks"`
	// Replaced are disks that an administrator has given up for lost.
	Replaced []volume.DiskID `json:"replaced,omitempty"`
	// Copies are paths that hold the same identity as a disk which was served after or beside them.
	Copies []string `json:"copies,omitempty"`
	// Disposable are disks in memory whose place another may take unasked.
	Disposable []volume.DiskID `json:"disposable,omitempty"`
}

// Open opens the state folder, making it if need be.
func Open(folder string, hook linux.Hook) (*State, error) {
	s := &State{known: knownDisks{Format: formatVersion, Disks: map[string]volume.DiskID{}}}
	if err := s.open(folder, hook); err != nil {
		s.Close()
		return nil, fmt.Errorf("state folder %s: %w", folder, err)
	}
	return s, nil
}

func (s *State) open(folder string, hook linux.Hook) (err error) {
	if err := os.MkdirAll(folder, 0o700); err != nil {
		return err
	}
	if s.dir, err = linux.OpenDir(folder, hook); err != nil {
		return err
	}
	if s.lock, err = s.dir.Open("state.lock", os.O_RDWR|os.O_CREATE); err != nil {
		return err
	}
	if err := linux.Lock(s.lock, lockTimeout); errors.Is(err, linux.ErrLocked) {
		return errors.New("another running driver holds it: stop that one, or use a folder for each node, " +
			"as --state-dir and as --data-dir")
	} else if err != nil {
		return err
	}
	if s.mounts, err = s.dir.EnsureSub("mounts", 0o700); err != nil {
		return err
	}
	if s.fresh, err = s.dir.EnsureSub("new", 0o700); err != nil {
		return err
	}
	// A driver that was killed may have left changes that can be seen but are not yet durable.
	if err := errors.Join(s.dir.Sync(), s.fresh.Sync()); err != nil {
		return err
	}
	if err := s.dropStaleNotes(); err != nil {
		klog.ErrorS(err, "Cannot clear the notes of mounts that have ended")
	}
	return s.read()
}

func (s *State) read() error {
	data, err := s.dir.ReadFile(disksFile, maxFileBytes)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	s.written = data
	if err == nil {
		err = json.Unmarshal(data, &s.known)
	}
	if s.known.Format > formatVersion {
		return fmt.Errorf("%s has format %d and this driver reads up to %d: upgrade the driver", disksFile,
			s.known.Format, formatVersion)
	}
	if err != nil {
		// Starting without it could take an unmounted disk's empty folder for a new disk.
		return fmt.Errorf("%s is damaged (%w): check that every disk is mounted, then delete that file", disksFile, err)
	}
	return nil
}

// Close unlocks the folder.
func (s *State) Close() {
	for _, dir := range []*linux.Dir{s.dir, s.mounts, s.fresh} {
		if dir != nil {
			dir.Close()
		}
	}
	linux.Unlock(s.lock)
}

// Disks gives the identity last seen at each path.
func (s *State) Disks() map[string]volume.DiskID {
	s.mu.Lock()
	defer s.mu.Unlock()
	return maps.Clone(s.known.Disks)
}

// Replaced reports whether a disk was given up for lost.
func (s *State) Replaced(id volume.DiskID) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Contains(s.known.Replaced, id)
}

// Remember durably notes the disk at a path; an empty id forgets the path.
// A disk that is then known at no path counts as replaced, until it is seen again.
func (s *State) Remember(path string, id volume.DiskID) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	before := s.known.Disks[path]
	if before == id && !slices.Contains(s.known.Copies, path) {
		return nil
	}
	next := knownDisks{Format: formatVersion, Disks: map[string]volume.DiskID{}, Disposable: s.known.Disposable}
	maps.Copy(next.Disks, s.known.Disks)
	next.Disks[path] = id
	if id == "" {
		delete(next.Disks, path)
	}
	for _, gone := range append(slices.Clone(s.known.Replaced), before) {
		if gone != "" && !slices.Contains(slices.Collect(maps.Values(next.Disks)), gone) {
			next.Replaced = append(next.Replaced, gone)
		}
	}
	next.Copies = slices.DeleteFunc(slices.Clone(s.known.Copies), func(p string) bool { return p == path })
	for other, otherID := range next.Disks {
		if otherID == id && other != path && !slices.Contains(next.Copies, other) {
			next.Copies = append(next.Copies, other)
		}
	}
	return s.save(next)
}

// MarkCopy durably notes that a path holds a copy of another disk. Remember clears that.
func (s *State) MarkCopy(path string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if slices.Contains(s.known.Copies, path) {
		return nil
	}
	next := s.known
	next.Copies = append(slices.Clone(next.Copies), path)
	return s.save(next)
}

// IsCopy reports whether a path holds a copy of another disk.
func (s *State) IsCopy(path string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Contains(s.known.Copies, path)
}

func (s *State) save(next knownDisks) error {
	data, err := json.MarshalIndent(next, "", "  ")
	if merged := stored.WithUnknown[knownDisks](s.written, data); merged != nil {
		data, err = json.MarshalIndent(merged, "", "  ")
	}
	if err != nil {
		return err
	}
	if err := s.dir.ReplaceFile(disksFile, append(data, '\n')); err != nil {
		return err
	}
	s.known, s.written = next, data
	return nil
}

// Memory names what keeps the state folder in memory, or is empty.
func (s *State) Memory() string { return s.dir.MemoryKind() }

// Disposable reports whether a disk is, or was until it was replaced, one that is expected to vanish at a reboot.
func (s *State) Disposable(id volume.DiskID) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Contains(s.known.Disposable, id)
}

// SetDisposable durably changes what Disposable reports.
func (s *State) SetDisposable(id volume.DiskID, disposable bool) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if slices.Contains(s.known.Disposable, id) == disposable {
		return nil
	}
	next := s.known
	next.Disposable = slices.DeleteFunc(slices.Clone(next.Disposable), func(d volume.DiskID) bool { return d == id })
	if disposable {
		next.Disposable = append(next.Disposable, id)
	}
	return s.save(next)
}
