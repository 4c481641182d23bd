package volume

import "fmt"

// Kind says what sort of failure an error is. Test for one with errors.Is.
type Kind string //nolint:errname // it reads as a kind of error, and its values carry the Err prefix

// The kinds of failure that a caller can act on. Any other error is a fault of the disk or the driver.
const (
	ErrInvalid    Kind = "invalid"
	ErrNotFound   Kind = "not found"
	ErrExists     Kind = "exists and differs"
	ErrBusy       Kind = "busy"
	ErrRefused    Kind = "refused in the present state"
	ErrOffline    Kind = "disk offline"
	ErrNoSpace    Kind = "no space"
	ErrOutOfRange Kind = "size out of range"
)

func (k Kind) Error() string { return string(k) }

// Errorf makes an error of this kind. The kind adds nothing to the message.
func (k Kind) Errorf(format string, args ...any) error {
	return &kindError{kind: k, cause: fmt.Errorf(format, args...)}
}

type kindError struct {
	kind  Kind
	cause error
}

func (e *kindError) Error() string   { return e.cause.Error() }
func (e *kindError) Unwrap() []error { return []error{e.kind, e.cause} }
