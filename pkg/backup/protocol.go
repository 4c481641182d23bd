package backup

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// A worker reads a job and then orders, and writes reports, all as JSON. It is the same binary as its parent, so
// none of this is a stored format.

type job struct {
	Client
	Members []jobMember
}

// jobMember has descriptors in place of a Member's directories. 0 is none.
type jobMember struct {
	Member
	HistoryFd, PlaceFd int
	PlaceName          string
}

type verb int

const (
	// Each of these gets an outcome.
	list verb = iota
	restorePoint
	verify
	renew
	begin
	pass
	hasRead
	commit
	prune
	// These come while one of the others runs.
	abort
	answerRoom
)

type order struct {
	Verb     verb
	Point    string         `json:",omitempty"`
	TakeOver bool           `json:",omitempty"`
	Mode     mirror.Mode    `json:",omitempty"`
	Files    []linux.FileID `json:",omitempty"`
	Refusal  *failure       `json:",omitempty"` // of room
}

// report has one field set.
type report struct {
	Progress *Progress    `json:",omitempty"`
	Room     *roomRequest `json:",omitempty"`
	Outcome  *outcome     `json:",omitempty"`
}

type roomRequest struct {
	Member int
	Bytes  int64
	Shared bool
}

type outcome struct {
	Failure  *failure
	Yes      bool
	Listings []Listing
	Findings Findings
	Points   []volume.Point
	Warnings []string
}

// failure is an error with what callers test it for.
type failure struct {
	Message string
	Kind    volume.Kind
	Errno   unix.Errno
}

func failureOf(err error) *failure {
	if err == nil {
		return nil
	}
	f := &failure{Message: err.Error()}
	f.Kind, _ = errors.AsType[volume.Kind](err)
	f.Errno, _ = errors.AsType[unix.Errno](err)
	return f
}

func (f *failure) asError() error {
	if f == nil {
		return nil
	}
	return relayedError(*f)
}

type relayedError failure

func (e relayedError) Error() string { return e.Message }

func (e relayedError) Unwrap() error {
	if e.Kind != "" {
		return e.Kind
	}
	if e.Errno != 0 {
		return e.Errno
	}
	return nil
}
