package volume

import (
	"errors"
	"maps"
	"slices"
	"strings"
	"time"
)

// SnapshotsDir is a folder in MetaDir.
const SnapshotsDir = "snapshots"

const (
	maxPauseKey     = "maxPause"
	defaultMaxPause = 5 * time.Second
	longestMaxPause = 10 * time.Minute
)

// SnapshotName is the Name in a snapshot's record. No volume's name has a slash, so the two never meet.
func SnapshotName(name string) string { return "snapshot/" + name }

// IsSnapshotName reports whether SnapshotName could have made a name.
func IsSnapshotName(name string) bool {
	name, is := strings.CutPrefix(name, SnapshotName(""))
	return is && CheckName(name) == nil
}

// SnapshotPath is the Path of a snapshot.
func SnapshotPath(id ID) string { return MetaDir + "/" + SnapshotsDir + "/" + string(id) }

// MaxPause is how long a volume's writers may be held for a copy. Zero never holds them.
func (v *Volume) MaxPause() time.Duration {
	if limit, err := parseMaxPause(v.Parameters[maxPauseKey]); err == nil {
		return limit
	}
	return defaultMaxPause
}

// SnapshotClass is what a VolumeSnapshotClass's parameters ask for.
type SnapshotClass struct {
	MaxPause *time.Duration // nil leaves it to the source's class
}

// ParseSnapshotClass reads the parameters of CreateSnapshot. It refuses any that it does not know.
func ParseSnapshotClass(parameters map[string]string) (class SnapshotClass, err error) {
	for _, name := range slices.Sorted(maps.Keys(parameters)) {
		if strings.HasPrefix(name, sidecarPrefix) {
			continue
		}
		if name != maxPauseKey {
			return class, ErrInvalid.Errorf("unknown snapshot class parameter %q: the only one is %s",
				name, maxPauseKey)
		}
		limit, err := parseMaxPause(parameters[name])
		if err != nil {
			return class, ErrInvalid.Errorf("snapshot class parameter %s is %q: %w", name, parameters[name], err)
		}
		class.MaxPause = &limit
	}
	return class, nil
}

func parseMaxPause(text string) (time.Duration, error) {
	limit, err := time.ParseDuration(strings.TrimSpace(text))
	if err != nil || limit < 0 || limit > longestMaxPause {
		return 0, errors.New(`use a time with its unit, such as 5s or 500ms, of at most 10m; "0" never pauses`)
	}
	return limit, nil
}

// FollowingID makes a fresh id for a snapshot that follows its volume to a disk. It keeps half of the nonce, which
// tells the snapshot from another that has had its name. The snapshot's id must be valid.
func FollowingID(disk DiskID, snapshot ID) ID {
	return ID(string(disk) + "-" + snapshot.lineage() + randomHex(nonceDigits-lineageDigits) + "-" + snapshot.Key())
}

// SameSnapshot reports whether two ids are of one snapshot, wherever it has followed its volume.
func SameSnapshot(a, b ID) bool {
	return a.Valid() && b.Valid() && a.Key() == b.Key() && a.lineage() == b.lineage()
}

const lineageDigits = nonceDigits / 2

func (id ID) lineage() string { return string(id[diskIDDigits+1:][:lineageDigits]) }

// EventSnapshotsLeft is the reason of an event on a claim whose snapshots have not followed it to its new node.
const EventSnapshotsLeft = "SnapshotsLeftBehind"
