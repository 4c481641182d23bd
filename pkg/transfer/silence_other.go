//go:build !linux

package transfer

import "syscall"

// Only nodes transfer. This lets the kubectl plugin share packages with them.
func limitSilence(_, _ string, _ syscall.RawConn) error { return nil }
