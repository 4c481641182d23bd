package pause

import (
	"errors"
	"time"
)

// Permit lets the pods at some mount points run until a time, which has a monotonic reading.
type Permit struct {
	MountPoints []string
	Until       time.Time
}

// Guard replaces all permits.
func (p *Pauser) Guard(map[string]Permit) error { return errors.ErrUnsupported }

// Kill ends every process of the pods that own these mount points.
func (p *Pauser) Kill([]string) error { return errors.ErrUnsupported }
