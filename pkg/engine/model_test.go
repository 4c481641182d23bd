package engine

import (
	"errors"
	"maps"

	"github.com/anishathalye/porcupine"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// model is the engine as its callers should see it, if they called one at a time.
type model map[volume.ID]modelled

type modelled struct {
	name           string
	where          whereabouts // absent is for good
	snapshot, kept bool
	source         volume.ID
	size           int64
	content        string
}

// call is one request. Its id may be of a volume that has long gone, or of the wrong sort.
type call struct {
	verb     string
	name     string
	id       volume.ID
	snapshot bool // the id is given as a snapshot's
	kept     bool
	size     int64
	text     string
	alone    bool // no other call runs, so none can be the reason for a failure
}

type answer struct {
	err     error
	id      volume.ID
	size    int64
	content string
	listed  model
}

var sequentialEngine = porcupine.Model{
	Init:  func() any { return model{} },
	Equal: func(a, b any) bool { return maps.Equal(as[model](a), as[model](b)) },
	Step: func(state, input, output any) (bool, any) {
		next := maps.Clone(as[model](state))
		return next.apply(as[call](input), as[answer](output)), next
	},
}

func as[T any](value any) T {
	typed, _ := value.(T)
	return typed
}

// apply reports whether a call may get this answer now, and makes its change.
func (m model) apply(c call, a answer) bool {
	if passing(a.err) || !c.alone && errors.Is(a.err, volume.ErrRefused) {
		return true
	}
	switch c.verb {
	case "create", "copy", "snapshot":
		return m.make(c, a)
	case "delete", "restore", "purge":
		return m.move(c, a)
	case "list":
		return maps.Equal(m.listing(), a.listed)
	}
	v := m[c.id]
	if v.where != inService || v.snapshot {
		return errors.Is(a.err, volume.ErrNotFound)
	}
	v.size, v.content = max(v.size, c.size), v.content+c.text
	m[c.id] = v
	return a.err == nil && (c.verb != "grow" || a.size == v.size) && (c.verb != "read" || a.content == v.content)
}

func (m model) named(name string) volume.ID {
	for id, v := range m {
		if v.name == name && v.where == inService {
			return id
		}
	}
	return ""
}

func (m model) make(c call, a answer) bool {
	made := modelled{
		name: c.name, where: inService, snapshot: c.verb == "snapshot", kept: c.kept, source: c.id, size: c.size,
	}
	if made.snapshot {
		made.name = volume.SnapshotName(c.name)
	}
	// A call that joins a copy gets that copy's failure, whose cause may have passed.
	if c.id != "" && !c.alone && (errors.Is(a.err, volume.ErrNotFound) || errors.Is(a.err, volume.ErrExists)) {
		return true
	}
	if id := m.named(made.name); id != "" {
		if v := m[id]; v.source != c.id || v.kept != c.kept || v.size < c.size {
			return errors.Is(a.err, volume.ErrExists)
		}
		return a.err == nil && a.id == id
	}
	if source := m[c.id]; c.id != "" {
		if source.where != inService || source.snapshot != c.snapshot {
			return errors.Is(a.err, volume.ErrNotFound)
		}
		// The size is taken when a copy begins, and the content at an instant before it ends.
		if made.size, made.content = max(c.size, source.size), source.content; !c.alone && a.size >= c.size {
			made.size = min(made.size, a.size)
		}
	}
	_, reused := m[a.id]
	m[a.id] = made
	return a.err == nil && !reused && a.size == made.size
}

// move takes a volume into the trash, or out of it.
func (m model) move(c call, a answer) bool {
	v, known := m[c.id]
	var want error
	switch rival := m.named(v.name); {
	case c.verb == "delete" && v.where == inService && v.snapshot == c.snapshot:
		if v.where = absent; v.kept {
			v.where = inTrash
		}
	case c.verb == "purge" && v.where == inService && !v.snapshot, c.verb == "restore" && rival != "" && rival != c.id:
		want = volume.ErrRefused
	case c.verb == "purge" && v.where == inTrash:
		v.where = absent
	case c.verb == "restore" && v.where == absent:
		want = volume.ErrNotFound
	case c.verb == "restore":
		v.where = inService
	}
	if known {
		m[c.id] = v
	}
	return errors.Is(a.err, want)
}

// listing leaves out what cannot be seen: what has gone, and the content of the trash.
func (m model) listing() model {
	listed := model{}
	for id, v := range m {
		if v.where == inTrash {
			v.content = ""
		}
		if v.where != absent {
			listed[id] = v
		}
	}
	return listed
}
