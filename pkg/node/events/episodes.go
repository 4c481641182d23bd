package events

import (
	"encoding/json"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/google/renameio/v2"
	"k8s.io/klog/v2"
)

// A problem that comes back within this time is in the same episode.
const quietPeriod = 5 * time.Minute

type episode struct {
	Problem  problem   `json:"trouble"`
	Began    time.Time `json:"began"`
	Reported bool      `json:"reported"`

	lastSeen, nextTry time.Time
}

// episodes are kept in a file, because the API server forgets an event after an hour.
// Losing that file costs a repeated warning and nothing more.
type episodes struct {
	file    string
	open    map[problem]*episode
	unsaved bool
}

func loadEpisodes(file string, now time.Time) *episodes {
	e := &episodes{file: file, open: map[problem]*episode{}}
	var saved []episode
	text, err := os.ReadFile(file)
	if err == nil {
		err = json.Unmarshal(text, &saved)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		klog.ErrorS(err, "Cannot read which warnings were raised, so some may be raised again", "file", file)
	}
	for _, one := range saved {
		one.lastSeen = now
		e.open[one.Problem] = &one
	}
	return e
}

// update begins and ends episodes.
func (e *episodes) update(found findings, now time.Time) {
	for _, w := range found.warnings {
		if e.open[w.problem] == nil {
			e.open[w.problem], e.unsaved = &episode{Problem: w.problem, Began: now}, true
		}
		e.open[w.problem].lastSeen = now
	}
	for t, one := range e.open {
		if found.mayPersist(t) {
			one.lastSeen = now
		} else if now.Sub(one.lastSeen) >= quietPeriod {
			delete(e.open, t)
			e.unsaved = true
		}
	}
}

// save may well fail, since the state folder can be on the disk that is full. The next call tries again.
func (e *episodes) save() {
	if !e.unsaved {
		return
	}
	text, err := json.Marshal(slices.Collect(maps.Values(e.open)))
	if err == nil {
		err = renameio.WriteFile(e.file, text, 0o600, renameio.WithTempDir(filepath.Dir(e.file)))
	}
	e.unsaved = err != nil
	if err != nil {
		klog.V(2).InfoS("Cannot save which warnings were raised", "err", err)
	}
}
