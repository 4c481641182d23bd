//go:build !linux

package harness

import "errors"

func (l *lab) inControl(func() error) error { return errors.ErrUnsupported }
