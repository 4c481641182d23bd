package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Cluster is what the engine needs to ask Kubernetes, for classes that come from local-path.
type Cluster interface {
	Claim(ctx context.Context, claim volume.Claim) (volume.ClaimDetails, error)
	// Owner names what in the cluster still has a directory of this node, or the volume recorded there (which may be
	// nil). It gives "" if nothing does.
	Owner(ctx context.Context, hostPath string, recorded *volume.Volume) (string, error)
}

// plan is a request with all that it takes from the configuration and the cluster.
type plan struct {
	Request
	directory string
	filled    bool
	holds     int64    // what it will be filled with, if that is known
	paths     []string // the disks that it may go to
	nowhere   string   // why there are none
}

func (e *Engine) plan(ctx context.Context, request Request) (p plan, err error) {
	class := request.Class
	details := sync.OnceValues(func() (volume.ClaimDetails, error) {
		if request.Unclaimed != nil {
			return *request.Unclaimed, nil
		}
		if e.options.Cluster == nil || class.Claim == (volume.Claim{}) {
			return volume.ClaimDetails{}, volume.ErrInvalid.Errorf("a claim's class, labels, " +
				"annotations and UID are known only in a cluster")
		}
		found, err := e.options.Cluster.Claim(ctx, class.Claim)
		if err != nil && !errors.Is(err, volume.ErrNotFound) {
			return found, volume.ErrOffline.Errorf("cannot read claim %s: %w", class.Claim, err)
		}
		return found, err
	})
	if class.ConfigEntry == "" && e.config.Load().PerClass() {
		found, err := details()
		if errors.Is(err, volume.ErrOffline) {
			return p, err
		}
		class.ConfigEntry = found.Class
	}
	if p, err = e.planDisks(class); err != nil {
		return p, err
	}
	p.Request = request
	p.directory, err = class.Directory(request.Name, details)
	return p, err
}

// planDisks finds the disks that the configuration gives a class.
func (e *Engine) planDisks(class volume.Class) (plan, error) {
	paths, err := e.config.Load().ClassPaths(e.options.Node, class.ConfigEntry)
	if err != nil {
		return plan{}, volume.ErrInvalid.Errorf("%w", err)
	}
	return planOver(paths, class), nil
}

func planOver(paths []string, class volume.Class) plan {
	p := plan{Request: Request{Class: class}, paths: paths}
	switch {
	case len(paths) == 0:
		p.nowhere = "it has no disk configured for this class"
	case class.NodePath == "":
	case slices.Contains(paths, class.NodePath):
		p.paths = []string{class.NodePath}
	default:
		p.paths, p.nowhere = nil, fmt.Sprintf("nodePath %q is none of its disks (%s)", class.NodePath,
			strings.Join(paths, ", "))
	}
	return p
}

func (p *plan) allows(diskPath string) bool { return slices.Contains(p.paths, diskPath) }

// volume is the new volume on a disk. Its backend's fields come from like.
func (p *plan) volume(s *store, like volume.Volume, size int64) *volume.Volume {
	v, class := withState(&like, volume.Creating), p.Class
	v.ID, v.Name, v.Path, v.Size, v.MixedAccess = volume.NewID(s.disk.ID(),
		p.Name), p.Name, p.directory, size, p.MixedAccess
	v.Root, v.Claim, v.Parameters, v.KeepSeconds = class.Root, class.Claim, class.Parameters, class.KeepSeconds
	v.Filled, v.Source, v.Move, v.IgnoreFSGroup = p.filled, p.Source.ID, p.move, p.ignoreFSGroup
	return v
}
