//go:build !linux

package harness

import (
	"context"
	"errors"
	"net"
)

func (*lab) dial(context.Context, string, string) (net.Conn, error) {
	return nil, errors.ErrUnsupported
}
