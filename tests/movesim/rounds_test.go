package movesim

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"io"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// applyTime is how long a standby's data is torn in each round.
const applyTime = 60 * time.Millisecond

// keeper is disk with standbys and permits. It takes the durable steps of package rounds in their order.
type keeper struct {
	disk
	m *machine
	f *fleet
}

func (k keeper) Get(id volume.ID) (engine.Volume, error) { return k.Describe(engine.Source{ID: id}) }
func (k keeper) ForgetRounds(volume.ID)                  {}

func (k keeper) List() []engine.Volume {
	return k.list(func(v *stored) bool { return v.State.InService() })
}

func (k keeper) Standbys() []engine.Volume {
	return k.list(func(v *stored) bool { return v.Standby != nil && !v.State.InService() })
}

func (k keeper) IsDeleted(id volume.ID) (deleted bool) {
	k.w.do(func() {
		deleted = k.w.disks[k.name] == id.Disk() && !k.w.offline[id.Disk()] && k.w.data[id] == nil &&
			!slices.ContainsFunc(k.w.trash, func(v *stored) bool { return v.ID == id })
	})
	return deleted
}

func (k keeper) change(id volume.ID, change func(*stored) error) error {
	return k.write(k.ctx, func() error {
		v, err := k.get(id)
		if err != nil {
			return err
		}
		return change(v)
	})
}

func (k keeper) Activate(id volume.ID) error {
	return k.change(id, func(v *stored) error {
		if v.State != volume.Arrived && v.State != volume.Ready {
			return volume.ErrRefused.Errorf("volume %s is %s", id, v.State)
		}
		v.State, v.Standby = volume.Ready, nil
		return nil
	})
}

func (k keeper) DeleteIncoming(id volume.ID) error {
	err := k.change(id, func(v *stored) error {
		if v.State != volume.Incoming && (v.State != volume.Arrived || !k.f.substitutes[id]) {
			k.w.fail("%s erased a copy of %s that is %s", k.name, v.Name, v.State)
		}
		delete(k.w.data, id)
		return nil
	})
	return ignoreGone(err)
}

func ignoreGone(err error) error {
	if errors.Is(err, volume.ErrNotFound) {
		return nil
	}
	return err
}

func (k keeper) SetGuarded(id volume.ID, guarded bool) error {
	return k.change(id, func(v *stored) error {
		if v.Guarded != guarded && v.State != volume.Ready {
			return volume.ErrRefused.Errorf("volume %s is %s", id, v.State)
		}
		v.Guarded = guarded
		return nil
	})
}

func (k keeper) Supersede(id volume.ID) error {
	return k.change(id, func(v *stored) error {
		v.State, v.Diverged = volume.Fenced, true
		return nil
	})
}

func (k keeper) Targets(ids ...volume.ID) (map[volume.ID][]string, error) {
	targets := map[volume.ID][]string{}
	k.w.do(func() {
		for uid := range k.m.pods {
			for _, id := range k.w.mounts[uid] {
				if slices.Contains(ids, id) {
					targets[id] = append(targets[id], string(uid))
				}
			}
		}
	})
	return targets, nil
}

// Guard measures each permit by the machine's own clock.
func (k keeper) Guard(permits map[string]engine.Permit) (err error) {
	k.w.do(func() {
		if err = k.ctx.Err(); err != nil {
			return
		}
		clear(k.m.permits)
		for _, permit := range permits {
			for _, pod := range permit.MountPoints {
				if until, found := k.m.permits[pod]; !found || permit.Until.Add(k.m.overrun).Before(until) {
					k.m.permits[pod] = permit.Until.Add(k.m.overrun)
				}
			}
		}
	})
	return err
}

func (k keeper) StopWriters(id volume.ID) error {
	return k.read(k.ctx, func() error {
		for uid, c := range k.m.pods {
			if slices.Contains(k.w.mounts[uid], id) {
				c.killed = time.Now()
			}
		}
		return nil
	})
}

// named needs the world's lock, as does writable.
func (k keeper) named(name string) *stored {
	for _, v := range k.w.data {
		if v.node == k.name && v.Name == name && k.w.online(v) {
			return v
		}
	}
	return nil
}

func (k keeper) writable() error {
	if k.m.full || k.w.offline[k.w.disks[k.name]] {
		return volume.ErrNoSpace.Errorf("no disk of node %s has room", k.name)
	}
	return nil
}

func (k keeper) CreateIncoming(ctx context.Context, a engine.IncomingRequest) (engine.Volume, error) {
	if err := k.write(ctx, func() error {
		if v := k.named(a.Source.Name); v != nil && v.State == volume.Standby {
			return k.trashStandby(v)
		}
		return k.writable()
	}); err != nil {
		return engine.Volume{}, err
	}
	return k.disk.CreateIncoming(ctx, a)
}

func (k keeper) substitute(
	ctx context.Context, key string, pv *corev1.PersistentVolume, fromBackup bool,
) (made engine.Volume, instant metav1.Time, err error) {
	lost := &volume.Volume{ID: volume.ID(pv.Spec.CSI.VolumeHandle), Name: pv.Name}
	if made, err = k.CreateIncoming(ctx, engine.IncomingRequest{Move: key, Source: lost}); err != nil {
		return made, instant, err
	}
	err = k.change(made.ID, func(v *stored) error {
		if v.State, k.f.substitutes[v.ID] = volume.Arrived, true; fromBackup {
			v.records, instant = k.f.backup, metav1.NewTime(k.f.ledger[k.f.backup].at.Truncate(time.Second))
		}
		return nil
	})
	return made, instant, err
}

func (k keeper) CreateStandby(ctx context.Context, source *volume.Volume, _ int64) (made engine.Volume, err error) {
	err = k.write(ctx, func() error {
		v := k.named(source.Name)
		switch {
		case v == nil && k.writable() != nil:
			return k.writable()
		case v == nil:
			v = k.w.store(k.name, source.Name)
			v.State, v.Standby = volume.Standby, &volume.StandbyCopy{}
		case v.State != volume.Standby || v.locked:
			return volume.ErrBusy.Errorf("node %s still has volume %s", k.name, v.ID)
		}
		v.Source, v.Size = source.ID, max(v.Size, source.Size)
		made = v.describe()
		return nil
	})
	return made, err
}

// withStandbys holds the volumes' locks, which end with the driver.
func (k keeper) withStandbys(ids []volume.ID, use func() error) (err error) {
	var held []*stored
	k.w.do(func() {
		for _, id := range ids {
			var v *stored
			switch v, err = k.get(id); {
			case err != nil:
			case k.ctx.Err() != nil || v.locked:
				err = volume.ErrBusy.Errorf("volume %s is busy", id)
			case v.State != volume.Standby:
				err = volume.ErrRefused.Errorf("volume %s is %s, and no standby", id, v.State)
			default:
				v.locked, held = true, append(held, v)
				continue
			}
			return
		}
	})
	defer k.w.do(func() {
		for _, v := range held {
			v.locked = false
		}
	})
	if err != nil {
		return err
	}
	return use()
}

func (k keeper) SettleStandby(ctx context.Context, id volume.ID) error {
	return k.withStandbys([]volume.ID{id}, func() error { return k.settle(ctx, id) })
}

func (k keeper) settle(ctx context.Context, id volume.ID) error {
	var next *volume.Generation
	if err := k.change(id, func(v *stored) error {
		state := *v.Standby
		if state.Next != nil && (state.Applying || k.allHave(state.Next)) {
			next, state.Applying, v.torn = state.Next, true, true
		} else {
			state.Next = nil
		}
		v.Standby = &state
		return nil
	}); err != nil || next == nil {
		return err
	}
	if !sleep(ctx, applyTime) {
		return ctx.Err()
	}
	return k.change(id, func(v *stored) error {
		v.records, v.torn, v.Standby = v.journal, false, &volume.StandbyCopy{Whole: next}
		return nil
	})
}

func (k keeper) allHave(next *volume.Generation) bool {
	is := func(g *volume.Generation) bool { return g != nil && g.ID == next.ID }
	return !slices.ContainsFunc(next.Group, func(id volume.ID) bool {
		peer := k.w.data[id]
		return peer != nil && peer.Standby != nil && !is(peer.Standby.Next) && !is(peer.Standby.Whole)
	})
}

func (k keeper) Promote(ctx context.Context, p engine.Promotion) (promoted engine.Volume, _ error) {
	look := func(v *stored) error {
		if promoted = v.describe(); v.Standby == nil {
			return volume.ErrRefused.Errorf("volume %s is no standby", v.ID)
		}
		return nil
	}
	if err := cmp.Or(k.Demote(p.ID, p.Move), k.change(p.ID, look)); err != nil {
		return promoted, err
	}
	if promoted.State == volume.Arrived {
		return promoted, p.Check(*promoted.Standby.Whole)
	}
	err := k.withStandbys([]volume.ID{p.ID}, func() error {
		if err := cmp.Or(k.settle(ctx, p.ID), k.change(p.ID, look)); err != nil {
			return err
		}
		if promoted.Standby.Whole == nil {
			return volume.ErrNotFound.Errorf("the standby has no whole copy yet")
		}
		if err := p.Check(*promoted.Standby.Whole); err != nil {
			return err
		}
		return k.change(p.ID, func(v *stored) error {
			v.State, v.Move = volume.Arrived, p.Move
			return look(v)
		})
	})
	return promoted, err
}

func (k keeper) Demote(id volume.ID, keep string) error {
	return k.change(id, func(v *stored) error {
		if v.State == volume.Arrived && v.Standby != nil && v.Move != keep {
			v.State, v.Move = volume.Standby, ""
		}
		return nil
	})
}

func (k keeper) DeleteStandby(id volume.ID) error {
	return ignoreGone(k.change(id, func(v *stored) error {
		if v.State != volume.Standby || v.locked {
			return volume.ErrBusy.Errorf("volume %s is busy", id)
		}
		if delete(k.w.data, id); v.Standby.Whole != nil && k.w.claims[v.Name] != nil {
			k.w.fail("%s erased a whole standby of %s", k.name, v.Name)
		}
		return nil
	}))
}

func (k keeper) TrashStandby(id volume.ID) error {
	return ignoreGone(k.change(id, k.trashStandby))
}

func (k keeper) trashPassedOver(_ context.Context, old engine.Volume) error {
	return ignoreGone(k.change(old.ID, func(v *stored) error {
		err := k.trashStandby(v)
		v.Spare = false
		return err
	}))
}

func (k keeper) trashStandby(v *stored) error {
	if v.State != volume.Standby || v.locked {
		return volume.ErrBusy.Errorf("volume %s is busy", v.ID)
	}
	if delete(k.w.data, v.ID); v.Standby.Whole != nil && !v.torn {
		v.Spare, k.w.trash = true, append(k.w.trash, v)
	}
	k.checkServedElsewhere(v)
	return nil
}

// round is what a primary sends, and with only an age what a standby answers.
type round struct {
	Records []int
	Age     time.Duration
	// The real commit has an age, counted from the standby's last answer, so a delay only makes it seem older.
	Instant time.Time
	Final   string
}

func (k keeper) ReceiveRounds(
	ctx context.Context, ids []volume.ID, token string, conn io.ReadWriteCloser, committed func(),
) error {
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	return k.withStandbys(ids, func() error {
		in, out := json.NewDecoder(conn), json.NewEncoder(conn)
		found, err := k.greet(ctx, ids, token)
		for err == nil {
			var r round
			if err = out.Encode(found); err == nil {
				err = in.Decode(&r)
			}
			if err == nil {
				if err = k.commit(ctx, ids, token, r); err == nil {
					committed()
				}
			}
		}
		return err
	})
}

func (k keeper) greet(ctx context.Context, ids []volume.ID, token string) (found round, _ error) {
	var held []string
	for _, id := range ids {
		if err := cmp.Or(k.settle(ctx, id), k.change(id, func(v *stored) error {
			if whole := v.Standby.Whole; whole != nil && whole.Token == token && whole.Source == v.Source {
				held, found.Age = append(held, whole.ID), max(time.Since(whole.Time), 1)
			}
			return nil
		})); err != nil {
			return found, err
		}
	}
	if len(held) < len(ids) || len(slices.Compact(held)) > 1 {
		found.Age = 0
	}
	return found, nil
}

func (k keeper) commit(ctx context.Context, ids []volume.ID, token string, r round) error {
	next := volume.Generation{ID: rand.Text(), Time: r.Instant, Token: token, Group: ids, Final: r.Final}
	for i, id := range ids {
		if err := k.change(id, func(v *stored) error {
			next.Source = v.Source
			v.journal, v.Standby = r.Records[i], &volume.StandbyCopy{Whole: v.Standby.Whole, Next: new(next)}
			return nil
		}); err != nil {
			return err
		}
	}
	for _, id := range ids {
		if err := k.settle(ctx, id); err != nil {
			return err
		}
	}
	return nil
}

type roundSender struct {
	keeper
	group  []*volume.Volume
	conn   io.Writer
	in     *json.Decoder
	found  time.Time
	broken error
}

func (k keeper) SendRounds(group []*volume.Volume, conn io.ReadWriteCloser) (engine.RoundSender, error) {
	s := &roundSender{keeper: k, group: group, conn: conn, in: json.NewDecoder(conn)}
	var greeting round
	err := s.in.Decode(&greeting)
	if greeting.Age > 0 {
		s.found = time.Now().Add(-greeting.Age)
	}
	return s, err
}

func (s *roundSender) Found() time.Time { return s.found }
func (s *roundSender) Broken() error    { return s.broken }

func (s *roundSender) Round(ctx context.Context) (engine.Round, error) {
	return s.send(ctx, "", func(v *stored) error {
		if v.State != volume.Ready {
			return volume.ErrBusy.Errorf("volume %s is being moved", v.ID)
		}
		return nil
	})
}

func (s *roundSender) LastRound(ctx context.Context, move string, holder func(string)) error {
	var holders []string
	_, err := s.send(ctx, move, func(v *stored) error {
		switch {
		case v.State != volume.Fenced:
		case s.w.mounted(v.ID):
			holders = append(holders, "a pod has it")
		default:
			holders = append(holders, "")
			return nil
		}
		return volume.ErrBusy.Errorf("volume %s is in use", v.ID)
	})
	for _, text := range holders {
		holder(text)
	}
	return err
}

func (s *roundSender) send(ctx context.Context, final string, check func(*stored) error) (done engine.Round, _ error) {
	r := round{Final: final}
	if err := s.read(ctx, func() error {
		for _, told := range s.group {
			v, err := s.get(told.ID)
			if err != nil {
				return err
			}
			if v.Size != told.Size {
				s.broken = volume.ErrBusy.Errorf("volume %s has grown", v.ID)
			}
			if err := cmp.Or(s.broken, check(v)); err != nil {
				return err
			}
			r.Records, done.Instant = append(r.Records, v.records), time.Now()
		}
		return nil
	}); err != nil {
		return done, err
	}
	r.Instant = done.Instant
	if s.broken = json.NewEncoder(s.conn).Encode(r); s.broken == nil {
		s.broken = s.in.Decode(new(round))
	}
	return done, s.broken
}
