// Package storage is where a repository's files lie: in a folder, or under a prefix of an S3 bucket.
package storage

import "context"

// Storage holds files by names such as "data/ab/ab12". It is safe for concurrent use.
//
// An error is fs.ErrNotExist only if the storage has answered that this very file is missing: never for a bucket that
// is missing, for access that is denied, or for a server that is away. Failures that may pass are tried again.
type Storage interface {
	// Put durably gives a file all of data or leaves it as it was. It does not keep data.
	Put(ctx context.Context, name string, data []byte) error
	// Get reads a whole file. One of over limit bytes is an error.
	Get(ctx context.Context, name string, limit int64) ([]byte, error)
	// ReadAt fills into. A file that is too short gives io.ErrUnexpectedEOF.
	ReadAt(ctx context.Context, name string, into []byte, offset int64) error
	// List calls each with the full name of every file below dir, at any depth. A missing dir is an empty one.
	List(ctx context.Context, dir string, each func(name string, size int64) error) error
	// Dirs gives the names of the directories directly in dir, which is "" for the top.
	Dirs(ctx context.Context, dir string) ([]string, error)
	// Remove durably removes a file. One that is missing is no error.
	Remove(ctx context.Context, name string) error
	// Sub is the storage below dir, which need not exist.
	Sub(dir string) Storage
	// String says where it is, as restic's -r does. It holds no key.
	String() string
}
