package backup

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/restic/storage"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	ownerFile     = "owner"
	maxOwnerBytes = 64 << 10
	// RenewEvery is how often Client.Renew is to be called.
	RenewEvery   = 30 * time.Minute
	ownerIsStale = 2 * time.Hour
)

// owner is the JSON of the file that says which cluster writes to a repository. It is a stored format. It is not
// encrypted, so renewing it takes no key.
type owner struct {
	Cluster string    `json:"cluster"`
	Volume  volume.ID `json:"volume"`
	Renewed time.Time `json:"renewed"`
}

// readOwner gives the zero owner if there is none.
func readOwner(ctx context.Context, s storage.Storage) (o owner, _ error) {
	text, err := s.Get(ctx, ownerFile, maxOwnerBytes)
	if errors.Is(err, fs.ErrNotExist) {
		return o, nil
	}
	if err == nil && json.Unmarshal(text, &o) != nil {
		o = owner{Cluster: "unknown", Renewed: time.Now()}
	}
	return o, err
}

func (o owner) write(ctx context.Context, s storage.Storage) error {
	o.Renewed = time.Now().UTC().Truncate(time.Second)
	text, _ := json.Marshal(o) // its fields all have a form
	return s.Put(ctx, ownerFile, text)
}

// yieldsTo gives nil if a cluster may write a member's backups. An owner that has been seen alive beside the member's
// volume never yields unasked: that volume is a rehearsal's, and the owner may only be down for a while.
func (o owner) yieldsTo(cluster string, m *member, now time.Time) error {
	if o.Cluster == "" || o.Cluster == cluster {
		return nil
	}
	mayBeLost := o.Renewed.Before(m.Made) || o.Volume == m.Volume
	if mayBeLost && now.Sub(o.Renewed) > ownerIsStale {
		return nil
	}
	until := "It has been running beside this one"
	if mayBeLost {
		until = "This one takes over at " + o.Renewed.Add(ownerIsStale).Format(time.RFC3339) + " if it stays silent"
	}
	return ErrNotOwner.Errorf("claim %s is not backed up: another cluster (%.40q) owns its backups, and was last seen "+
		"at %s. %s. If that cluster is gone, run `kubectl localpath backup %s -n %s --take-over`",
		m.Claim, o.Cluster, o.Renewed.Format(time.RFC3339), until, m.Claim.Name, m.Claim.Namespace)
}

// checkOwner fails unless this cluster may write to a member's repository.
func (w *worker) checkOwner(ctx context.Context, m *member, takeOver bool) error {
	if w.isLocal() {
		return nil
	}
	if w.Remote.ReadOnly {
		return ErrNotOwner.Errorf("claim %s is not backed up, since the Secret has LOCALPATH_READ_ONLY", m.Claim)
	}
	s, err := w.storageOf(ctx, m)
	if err != nil || takeOver {
		return err
	}
	o, err := readOwner(ctx, s)
	if err != nil {
		return err
	}
	return o.yieldsTo(w.Cluster, m, time.Now())
}

// ifOwned calls write if this cluster is the owner already.
func (w *worker) ifOwned(ctx context.Context, m *member, write func(owner, storage.Storage) error) error {
	s, err := w.storageOf(ctx, m)
	if err != nil || w.Remote.ReadOnly {
		return err
	}
	o, err := readOwner(ctx, s)
	if err != nil || o.Cluster != w.Cluster && !w.isLocal() {
		return err
	}
	return write(o, s)
}

func (w *worker) renew(ctx context.Context) (failures error) {
	if _, err := w.openRemote(ctx); err != nil {
		return err
	}
	for _, m := range w.members {
		if err := w.ifOwned(ctx, m, func(o owner, s storage.Storage) error { return o.write(ctx, s) }); err != nil {
			failures = errors.Join(failures, fmt.Errorf("claim %s: %w", m.Claim, err))
		}
	}
	return failures
}
