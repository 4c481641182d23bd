// Package builtin lists the driver's backends.
package builtin

import (
	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/backend/dir"
	"github.com/localpath-csi/localpath-csi/pkg/backend/image"
	"github.com/localpath-csi/localpath-csi/pkg/backend/quota"
)

// All is the value for engine.Options.Backends. The first takes every soft class, so the others see only hard ones.
func All() backend.Set {
	return backend.Set{dir.Backend{}, quota.Backend{}, image.Backend{}}
}
