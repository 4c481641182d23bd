// Package backup keeps a volume's Points in restic repositories: its backups in the one that the cluster's Secret
// names, and its scheduled snapshots in one on its own disk. It knows neither the engine nor Kubernetes.
//
// All work runs in a worker: a child process of the same program, which lives for one job. So the driver's memory
// does not grow, and a server or a folder that hangs holds up only that job. A worker gets its keys on its standard
// input, and ends when that does.
//
// Each claim has a repository of its own. One cluster owns it, and only the node that has the volume writes to it.
package backup

import (
	"context"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/restic/storage"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// ErrNotOwner says that this cluster may only read a repository.
const ErrNotOwner volume.Kind = "not the owner"

// Stage is what a worker is doing.
type Stage string

// These have the values of nodeapi's stages.
const (
	Reading   Stage = "reading"
	Uploading Stage = "uploading"
	Pruning   Stage = "pruning"
	Writing   Stage = "writing"
)

// Progress is how far a worker has come in its Stage.
type Progress struct {
	Stage        Stage
	Bytes, Total int64
}

// Client starts workers.
type Client struct {
	Keeping  volume.Keeping
	Remote   storage.Config // for volume.Backups
	HostRoot string         // in which a folder of Remote lies
	Cluster  string         // as volume.Point.Cluster
	Progress func(Progress) `json:"-"` // may be nil
}

// Repository names one claim's repository.
type Repository struct {
	Claim volume.Claim
	// History is the volume's folder on its disk. It holds the scheduled snapshots, and what a Capture caches.
	History *linux.Dir `json:"-"`
}

// Listing is the Points of one repository, the oldest first.
type Listing struct {
	Claim  volume.Claim
	Points []volume.Point
	// Problem says why the repository cannot be read, and Damage names each Point that alone cannot.
	Problem string
	Damage  []string
}

// List reads repositories, and leaves out those that have nothing. For backups, a Claim without a name stands for all
// of its namespace, and an empty one for all.
func (c Client) List(ctx context.Context, repositories ...Repository) ([]Listing, error) {
	done, err := c.run(ctx, order{Verb: list}, membersOf(repositories))
	return done.Listings, err
}

// Restore writes a Point into an empty directory or a zeroed file. reserve is as in mirror.Options.
func (c Client) Restore(
	ctx context.Context, from Repository, point string, to tree.Place, reserve func(int64, bool) error,
) error {
	members := []Member{{Repository: from, Place: to, Reserve: reserve}}
	_, err := c.run(ctx, order{Verb: restorePoint, Point: point}, members)
	return err
}

// Findings are what Verify has found.
type Findings struct {
	Points  []volume.Point
	Damaged []string // the IDs of those that cannot be restored whole
	Faults  []string
}

// Verify reads all of a repository. If this cluster owns that, its next Capture stores what is damaged again.
func (c Client) Verify(ctx context.Context, repository Repository) (Findings, error) {
	done, err := c.run(ctx, order{Verb: verify}, []Member{{Repository: repository}})
	return done.Findings, err
}

// Renew says in those of the repositories that this cluster owns that it still uses them.
func (c Client) Renew(ctx context.Context, repositories ...Repository) error {
	_, err := c.run(ctx, order{Verb: renew}, membersOf(repositories))
	return err
}

func membersOf(repositories []Repository) (members []Member) {
	for _, repository := range repositories {
		members = append(members, Member{Repository: repository})
	}
	return members
}

func (c Client) run(ctx context.Context, o order, members []Member) (outcome, error) {
	w, err := c.start(members)
	if err != nil {
		return outcome{}, err
	}
	defer w.stop()
	return w.call(ctx, o)
}

// Member is one volume of a Capture.
type Member struct {
	Repository
	Place     tree.Place `json:"-"`
	MmapTimes mirror.MmapTimes
	Reserve   func(bytes int64, shared bool) error `json:"-"` // for what is written in History

	Volume volume.ID
	Used   int64        // as last measured; 0 if that is not known
	Made   time.Time    // when the volume was
	Like   volume.Point // has the Volume, Line, Class, Manual, Size, Hard and Block of the new Point
	Keep   volume.Retention
}

// Capture makes a Point of each of its members, all of one instant. Its methods are called one at a time.
type Capture struct{ worker *process }

// StartCapture opens or makes the repositories, and locks them. takeOver makes this cluster their owner in any case.
func (c Client) StartCapture(ctx context.Context, members []Member, takeOver bool) (*Capture, error) {
	w, err := c.start(members)
	if err != nil {
		return nil, err
	}
	if _, err := w.call(ctx, order{Verb: begin, TakeOver: takeOver}); err != nil {
		w.stop()
		return nil, err
	}
	return &Capture{w}, nil
}

// Pass reads what has changed, and reports whether that has given one instant. Only the first waits for the network,
// and never one that is Held.
func (c *Capture) Pass(ctx context.Context, mode mirror.Mode) (exact bool, _ error) {
	done, err := c.worker.call(ctx, order{Verb: pass, Mode: mode})
	return done.Yes, err
}

// HasRead reports whether the last pass, which was not Live, has read any of these files.
func (c *Capture) HasRead(ctx context.Context, files []linux.FileID) (bool, error) {
	done, err := c.worker.call(ctx, order{Verb: hasRead, Files: files})
	return done.Yes, err
}

// Commit follows an exact pass, and gives the members' new Points.
func (c *Capture) Commit(ctx context.Context) (points []volume.Point, warnings []string, _ error) {
	done, err := c.worker.call(ctx, order{Verb: commit})
	return done.Points, done.Warnings, err
}

// Prune removes the Points that have expired, if Commit has succeeded, and from time to time the data that none has.
func (c *Capture) Prune(ctx context.Context) error {
	_, err := c.worker.call(ctx, order{Verb: prune})
	return err
}

// Close ends the worker.
func (c *Capture) Close() { c.worker.stop() }
