package movestore

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/retry"

	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// MaxVolumes is how many volumes can move together.
const MaxVolumes = 64

// ErrCommitted is the answer to a Cancel that comes too late.
var ErrCommitted = errors.New("the claim is bound on the new node already: let the move end, and move it back. " +
	"If that node is gone for good, pass --force")

// Cluster is where moves are kept. An unknown move's name gives an error for which apierrors.IsNotFound holds.
type Cluster struct {
	Journals ConfigMaps
}

// Spec asks for a move.
type Spec struct {
	From, To       string                     // names of nodes
	Volumes        []*corev1.PersistentVolume // as they were read; they move together
	BytesPerSecond int64                      // for all of them together; 0 is no limit
	Force          bool                       // stop pods that nothing would make again
}

// Begin asks for a move and gives its name. It fails if one of the PVs is in a move that has not ended.
func (c Cluster) Begin(ctx context.Context, spec Spec) (name string, err error) {
	j, err := spec.journal()
	if err != nil {
		return "", err
	}
	others, err := c.store().List(ctx)
	if err != nil && !errors.Is(err, pvswap.ErrUnreadable) {
		return "", err
	}
	for _, other := range others {
		for _, entry := range j.Volumes {
			if other.Phase != Ended && other.Entry(entry.PV) != nil {
				return "", fmt.Errorf("PV %s is in %s, to node %s: let that end, or cancel it", entry.PV,
					other.Name, other.To)
			}
		}
	}
	return j.Name, c.store().Create(ctx, j)
}

func (s Spec) journal() (*Journal, error) {
	switch {
	case s.From == "" || s.To == "" || s.From == s.To:
		return nil, errors.New("a move takes two different nodes")
	case len(s.Volumes) == 0 || len(s.Volumes) > MaxVolumes:
		return nil, fmt.Errorf("%d volumes would move together: the limits are 1 and %d", len(s.Volumes), MaxVolumes)
	case s.BytesPerSecond < 0:
		return nil, errNegativeRate
	}
	j := &Journal{
		Name: "move-" + strings.ToLower(rand.Text()[:10]), From: s.From, To: s.To, BytesPerSecond: s.BytesPerSecond,
		Force: s.Force,
	}
	j.Enter(Starting)
	j.Began = j.Since
	for _, pv := range s.Volumes {
		entry := Entry{PV: pv.Name, UID: pv.UID, Source: pvinfo.ID(pv), Claim: pvinfo.Claim(pv)}
		if !entry.Source.Valid() {
			return nil, fmt.Errorf("PV %s is not a volume of %s", pv.Name, volume.DriverName)
		}
		for _, other := range j.Volumes {
			if other.Source == entry.Source {
				return nil, fmt.Errorf("PVs %s and %s name one volume: delete one of them, under policy Retain",
					other.PV, pv.Name)
			}
		}
		if pv.Status.Phase == corev1.VolumeBound && pv.Spec.ClaimRef != nil {
			entry.ClaimUID = pv.Spec.ClaimRef.UID
		}
		j.Volumes = append(j.Volumes, entry)
	}
	return j, nil
}

// Cancel has a move rolled back, or gives ErrCommitted. It does not wait.
func (c Cluster) Cancel(ctx context.Context, name string) error {
	return c.change(ctx, name, func(j *Journal) error {
		if j.Phase.Undoable() {
			j.Undo(Cancelled)
		}
		if j.Undone == "" && j.Phase != Reverting {
			return ErrCommitted
		}
		return nil
	})
}

// Revert is Cancel that also turns a committed move back, if its destination has failed. Whatever a pod has
// written there is then only in that node's trash. A move whose destination works goes on.
func (c Cluster) Revert(ctx context.Context, name string) error {
	if err := c.Cancel(ctx, name); !errors.Is(err, ErrCommitted) {
		return err
	}
	return c.change(ctx, name, func(j *Journal) error {
		j.Revert = time.Now()
		return nil
	})
}

var errNegativeRate = errors.New("the rate is negative: use 0 for no limit")

// SetRate changes the limit on a move's bytes per second. 0 lifts it.
func (c Cluster) SetRate(ctx context.Context, name string, bytesPerSecond int64) error {
	if bytesPerSecond < 0 {
		return errNegativeRate
	}
	return c.change(ctx, name, func(j *Journal) error {
		j.BytesPerSecond = bytesPerSecond
		return nil
	})
}

// Acknowledge forgets a move that has ended. The controller does so by itself after an hour.
func (c Cluster) Acknowledge(ctx context.Context, name string) error {
	j, err := c.store().Get(ctx, name)
	if err == nil && j.Phase != Ended {
		return fmt.Errorf("%s has not ended", name)
	}
	if err == nil {
		err = c.store().Delete(ctx, j)
	}
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}

func (c Cluster) change(ctx context.Context, name string, edit func(*Journal) error) error {
	return retry.RetryOnConflict(wait.Backoff{Steps: 20}, func() error {
		j, err := c.store().Get(ctx, name)
		if err != nil {
			return err
		}
		if err := edit(j); err != nil {
			return err
		}
		return c.store().Save(ctx, j)
	})
}

func (c Cluster) store() Store { return Store{ConfigMaps: c.Journals} }
