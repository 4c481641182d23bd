package backup

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/localpath-csi/localpath-csi/pkg/backup/restore"
	"github.com/localpath-csi/localpath-csi/pkg/restic"
	"github.com/localpath-csi/localpath-csi/pkg/restic/storage"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Reading takes no lock, so it works with keys that may only read. A prune meanwhile can only make it fail.

func (w *worker) list(ctx context.Context) ([]Listing, error) {
	members, err := w.expand(ctx)
	if err != nil {
		return nil, err
	}
	listings := make([]Listing, len(members))
	var group errgroup.Group
	group.SetLimit(2) // each takes 32 MiB for its key
	for i, m := range members {
		group.Go(func() error {
			damage, err := w.open(ctx, m)
			listings[i] = Listing{Claim: m.Claim, Points: publicPoints(m.points)}
			for _, err := range damage {
				listings[i].Damage = append(listings[i].Damage, err.Error())
			}
			if err != nil && !errors.Is(err, restic.ErrNoRepository) {
				listings[i].Problem = err.Error()
			}
			return ctx.Err()
		})
	}
	err = group.Wait()
	isEmpty := func(l Listing) bool { return len(l.Points)+len(l.Damage)+len(l.Problem) == 0 }
	return slices.DeleteFunc(listings, isEmpty), err
}

// expand gives a member for each repository that a Claim without a name stands for.
func (w *worker) expand(ctx context.Context) (members []*member, err error) {
	if w.isLocal() {
		return w.members, nil
	}
	remote, err := w.openRemote(ctx)
	if err != nil {
		return nil, err
	}
	named := func(name, in string) ([]string, error) {
		if name != "" {
			return []string{name}, nil
		}
		names, err := remote.Dirs(ctx, in)
		slices.Sort(names)
		return slices.DeleteFunc(names, func(name string) bool { return name[0] == '.' || name == "lost+found" }), err
	}
	for _, m := range w.members {
		namespaces, err := named(m.Claim.Namespace, "")
		if err != nil {
			return nil, err
		}
		for _, namespace := range namespaces {
			names, err := named(m.Claim.Name, namespace)
			if err != nil {
				return nil, err
			}
			for _, name := range names {
				found := &member{}
				found.Claim = volume.Claim{Namespace: namespace, Name: name}
				members = append(members, found)
			}
		}
	}
	return members, nil
}

func (w *worker) restore(ctx context.Context, id string) error {
	m := w.members[0]
	if _, err := w.open(ctx, m); err != nil {
		return err
	}
	at := slices.IndexFunc(m.points, func(p point) bool { return p.ID == id })
	if at < 0 {
		return volume.ErrNotFound.Errorf("claim %s has no %s %.8q: see `kubectl localpath %ss %s -n %s`",
			m.Claim, w.Keeping, id, w.Keeping, m.Claim.Name, m.Claim.Namespace)
	}
	p := m.points[at]
	if p.Block != (m.Place.Name != "") {
		return volume.ErrInvalid.Errorf("%s %s of claim %s has another volumeMode than the volume: use the same",
			w.Keeping, p.ShortID(), m.Claim)
	}
	if err := m.repository.RecoverIndex(ctx); err != nil {
		return err
	}
	w.enter(Writing, p.Bytes)
	options := mirror.Options{Reserve: m.Reserve, Progress: w.advance}
	err := restore.Run(ctx, m.repository, p.snapshot.Tree, m.Place, options)
	if errors.Is(err, restic.ErrDamaged) {
		return fmt.Errorf("%s %s of claim %s cannot be restored: %w. `kubectl localpath verify` says which others are "+
			"whole", w.Keeping, p.ShortID(), m.Claim, err)
	}
	return err
}

func (w *worker) verify(ctx context.Context) (Findings, error) {
	m := w.members[0]
	damage, err := w.open(ctx, m)
	if errors.Is(err, restic.ErrNoRepository) {
		return Findings{}, volume.ErrNotFound.Errorf("claim %s has no %ss", m.Claim, w.Keeping)
	}
	if err != nil {
		return Findings{}, err
	}
	var snapshots []restic.Snapshot
	for _, p := range m.points {
		snapshots = append(snapshots, p.snapshot)
	}
	w.enter(Reading, 0)
	found, err := m.repository.Verify(ctx, snapshots, func(bytes, total int64) {
		w.total.Store(total)
		w.advance(bytes)
	})
	if err != nil {
		return Findings{}, err
	}
	findings := Findings{Points: publicPoints(m.points), Faults: found.Faults}
	for _, id := range found.Damaged {
		findings.Damaged = append(findings.Damaged, id.String())
	}
	if err := w.ifOwned(ctx, m, func(owner, storage.Storage) error {
		return m.repository.NoteDamage(ctx, found)
	}); err != nil {
		damage = append(damage, fmt.Errorf("the damage cannot be noted for the next %s: %w", w.Keeping, err))
	}
	for _, err := range damage {
		findings.Faults = append(findings.Faults, err.Error())
	}
	return findings, nil
}
