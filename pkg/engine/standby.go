package engine

import (
	"cmp"
	"context"
	"errors"
	"io"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/engine/catalog"
	"github.com/localpath-csi/localpath-csi/pkg/engine/pool"
	"github.com/localpath-csi/localpath-csi/pkg/engine/space"
	"github.com/localpath-csi/localpath-csi/pkg/engine/task"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/pkg/tree/rounds"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// CreateStandby makes an empty standby of another node's volume, as its class would make a new one. If there is one of
// that name, it gives that the source's size and settings.
func (e *Engine) CreateStandby(ctx context.Context, source *volume.Volume, usedBytes int64) (Volume, error) {
	request, err := IncomingRequest{Move: "standby", Source: source}.request()
	if err != nil {
		return Volume{}, err
	}
	request.move, request.standby = "", true
	unlock, err := e.locks.Try(task.Volume, volume.Key(request.Name))
	if err != nil {
		return Volume{}, err
	}
	defer unlock()
	disks := e.pool.Candidates()
	defer disks.Release()
	if s, v, err := e.findStandby(disks, source.ID.Key()); err != nil {
		return Volume{}, err
	} else if v != nil && v.Block == source.Block {
		return followSource(s, v, source, request)
	}
	if _, err := e.findExisting(disks, request.Name, func(v *volume.Volume) error {
		return volume.ErrBusy.Errorf("node %s still has volume %s: see `kubectl localpath volumes --orphans`",
			e.options.Node, v.ID)
	}); err != nil {
		return Volume{}, err
	}
	p, err := e.plan(ctx, request)
	if err != nil {
		return Volume{}, err
	}
	if s, v := e.reviveSpare(ctx, p.allowed(disks), source); v != nil {
		return followSource(s, v, source, request)
	}
	p.filled, p.contentBytes = true, usedBytes
	s, v, err := e.begin(ctx, disks, p)
	if err != nil {
		return Volume{}, err
	}
	return e.finish(ctx, s, v)
}

// findStandby needs the name's lock.
func (e *Engine) findStandby(disks pool.Candidates, key string) (*pool.Store, *volume.Volume, error) {
	for _, d := range disks {
		v, _ := d.Lookup(key) // findExisting reports damage
		if v == nil || v.Standby == nil {
			continue
		}
		if err := e.checkNoRounds(v.ID); err != nil {
			return nil, nil, err
		}
		if v, _ = d.Lookup(key); v != nil && v.State == volume.Standby {
			return d.Store, v, nil
		}
	}
	return nil, nil, nil
}

func followSource(s *pool.Store, v, source *volume.Volume, like Request) (Volume, error) {
	v, err := growTo(s, v, source.Size)
	if err != nil {
		return Volume{}, err
	}
	updated := *v
	updated.Source, updated.Claim, updated.History = source.ID, source.Claim, like.history
	return describe(s, &updated), s.Save(&updated)
}

func growTo(s *pool.Store, v *volume.Volume, size int64) (*volume.Volume, error) {
	if size <= v.Size {
		return v, nil
	}
	if err := grow(s, v, size); err != nil {
		return nil, err
	}
	return s.Get(v.ID, catalog.Any)
}

// Standbys describes the standbys of every disk that is online, also those that a move has made Arrived.
func (e *Engine) Standbys() []Volume { return e.list(isStandby) }

func isStandby(v *volume.Volume) bool {
	return v.Standby != nil && (v.State == volume.Standby || v.State == volume.Arrived)
}

// ReceiveRounds keeps standbys up to date from a SendRounds, until the connection or ctx ends. It calls committed after
// each round. Follow it with SettleStandby.
func (e *Engine) ReceiveRounds(
	ctx context.Context, ids []volume.ID, token string, conn io.ReadWriteCloser, committed func(),
) error {
	r := &rounds.Receiver{Token: token, Committed: committed}
	var open func(ctx context.Context, rest []volume.ID) error
	open = func(ctx context.Context, rest []volume.ID) error {
		if len(rest) == 0 {
			return r.Run(ctx, conn)
		}
		return e.withStandby(rest[0], func(s *standby) error {
			ctx, cancel := s.store.WhileOnline(ctx)
			defer cancel()
			r.Standbys, r.Sources = append(r.Standbys, s), append(r.Sources, s.volume.Source)
			return open(ctx, rest[1:])
		})
	}
	return open(ctx, ids)
}

// SettleStandby finishes or drops a round that was cut short.
func (e *Engine) SettleStandby(ctx context.Context, id volume.ID) error {
	return e.withStandby(id, func(s *standby) error { return rounds.Settle(ctx, s) })
}

// Promotion asks for a standby to become the copy of a move.
type Promotion struct {
	ID   volume.ID
	Move string
	Size int64 // that its claim has by now
	// Check, if set, may refuse the generation that it holds.
	Check func(volume.Generation) error
}

// Promote makes a standby Arrived. It can be repeated, also for another move.
func (e *Engine) Promote(ctx context.Context, p Promotion) (promoted Volume, _ error) {
	if err := e.Demote(p.ID, p.Move); err != nil {
		return promoted, err
	}
	if v, err := e.get(p.ID, catalog.Any); err == nil && v.State == volume.Arrived {
		if p.Check != nil && v.Standby != nil {
			err = p.Check(*v.Standby.Whole)
		}
		return v, cmp.Or(err, e.transition(p.ID, volume.Arrived, volume.Arrived)) // its sync may be missing
	}
	err := e.withStandby(p.ID, func(s *standby) error {
		if err := cmp.Or(s.store.CheckData(s.volume), rounds.Settle(ctx, s)); err != nil {
			return err
		}
		if s.State().Whole == nil {
			return volume.ErrNotFound.Errorf("the standby on node %s has no whole copy yet", e.options.Node)
		}
		if p.Check != nil {
			if err := p.Check(*s.State().Whole); err != nil {
				return err
			}
		}
		v, err := growTo(s.store, s.volume, p.Size)
		if err != nil { // the data matters more than the last growth
			klog.ErrorS(err, "A standby is promoted with less than its claim's size", "volume", p.ID)
			v = s.volume
		}
		v = catalog.WithState(v, volume.Arrived)
		v.Move = p.Move
		promoted = describe(s.store, v)
		return s.store.Save(v)
	})
	return promoted, err
}

// Demote makes a promoted standby a standby again, unless it is the copy of the move keep.
func (e *Engine) Demote(id volume.ID, keep string) error {
	return e.change(id, catalog.Any, func(s *pool.Store, v *volume.Volume) error {
		if v.State != volume.Arrived || v.Standby == nil || v.Move == keep {
			return nil
		}
		v = catalog.WithState(v, volume.Standby)
		v.Move = ""
		return s.Save(v)
	})
}

// standby is a rounds.Standby.
type standby struct {
	e       *Engine
	store   *pool.Store
	volume  *volume.Volume
	journal *linux.Dir
}

// withStandby holds only the standby's own lock during use, which may be for days. Its name's lock stays free for the
// volumes that had that name here before.
func (e *Engine) withStandby(id volume.ID, use func(*standby) error) error {
	s, err := e.pool.Acquire(id)
	if err != nil {
		return err
	}
	defer s.Release()
	v, unlock, err := e.lockStandby(s, id)
	if err != nil {
		return err
	}
	defer unlock()
	// A Save that failed may still have landed, and its Next would then vouch for a journal that has changed.
	if err := cmp.Or(s.Disk.SetState(v), s.Disk.SyncRecords()); err != nil {
		return err
	}
	journal, err := s.Disk.EnsureJournal(id)
	if err != nil {
		return err
	}
	defer journal.Close()
	return use(&standby{e, s, v, journal})
}

func (e *Engine) lockStandby(s *pool.Store, id volume.ID) (_ *volume.Volume, unlock func(), _ error) {
	unlockName, err := e.locks.Try(task.Volume, id.Key())
	if err != nil {
		return nil, nil, err
	}
	defer unlockName()
	if err := e.checkNoRounds(id); err != nil {
		return nil, nil, err
	}
	v, err := s.Get(id, catalog.Any)
	if err == nil && v.State != volume.Standby {
		err = volume.ErrRefused.Errorf("volume %s is %s, and no standby", id, v.State)
	}
	if err == nil {
		unlock, err = e.locks.Try(task.Standby, string(id))
	}
	return v, unlock, err
}

// checkNoRounds fails during withStandby. The caller holds the name's lock, and reads the record only after this.
func (e *Engine) checkNoRounds(id volume.ID) error {
	if e.locks.Held(task.Standby, string(id)) {
		return volume.ErrBusy.Errorf("standby %s is taking rounds: try again", id)
	}
	return nil
}

func (s *standby) ID() volume.ID             { return s.volume.ID }
func (s *standby) State() volume.StandbyCopy { return *s.volume.Standby }
func (s *standby) Hard() bool                { return s.volume.Hard() }
func (s *standby) Journal() *linux.Dir       { return s.journal }

func (s *standby) Save(state volume.StandbyCopy) error {
	updated := *s.volume
	updated.Standby = &state
	err := s.store.Save(&updated)
	if err == nil {
		s.volume = &updated
	}
	return err
}

func (s *standby) PeerState(id volume.ID) (state *volume.StandbyCopy, _ error) {
	err := s.e.pool.With(id, catalog.Any, func(store *pool.Store, peer *volume.Volume) error {
		if state = peer.Standby; store == s.store {
			return nil
		}
		return store.Disk.SyncRecords()
	})
	if errors.Is(err, volume.ErrNotFound) {
		return nil, nil
	}
	return state, err
}

func (s *standby) Grant() (func(int64, bool) error, func(), error) {
	return grantBeside(s.store, s.volume)
}

func (s *standby) Read(use func(tree.Place) error) error {
	return s.store.WithData(s.volume, func(b backend.Backend, data backend.Data) error { return b.Open(data, use) })
}

func (s *standby) Write(_ context.Context, limited bool, write func(tree.Place, mirror.Options) error) error {
	g, options := &space.Grant{Account: s.store.Space, Draft: s.volume}, mirror.Options{}
	defer g.End()
	if limited {
		options.Reserve = g.Reserve
	}
	defer s.store.Remeasure(s.volume)
	return g.Explain(s.Read(func(to tree.Place) error {
		if err := write(to, options); err != nil {
			return err
		}
		return s.journal.Change("syncfs", "", to.Dir.SyncFilesystem)
	}))
}
