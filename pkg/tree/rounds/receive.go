package rounds

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"time"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/pkg/tree/stream"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// A round makes far fewer passes of one member.
const maxPasses = 64

// Receiver is the standbys' end.
type Receiver struct {
	Standbys []Standby
	Sources  []volume.ID // one for each
	Token    string
	// Committed is called after each round.
	Committed func()

	wire     *wire
	journals map[int]*openJournal // of this round, by member
	ready    time.Time            // when it last answered a kindReady
}

// Run takes rounds until the connection or ctx ends. The caller then settles the standbys.
func (r *Receiver) Run(ctx context.Context, conn io.ReadWriteCloser) error {
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	r.wire, r.journals = newWire(conn), map[int]*openJournal{}
	defer r.endGrants()
	err := r.greet(ctx)
	for err == nil {
		err = r.next(ctx)
	}
	// The primary reads the reason only once its writes fail.
	defer time.AfterFunc(time.Second, func() { _ = conn.Close() }).Stop()
	_ = r.wire.write(kindFail, 0, []byte(err.Error()))
	return cmp.Or(ctx.Err(), err)
}

func (r *Receiver) endGrants() {
	for _, journal := range r.journals {
		journal.end()
	}
	clear(r.journals)
}

func (r *Receiver) greet(ctx context.Context) error {
	generations := make([]generation, len(r.Standbys))
	for i, s := range r.Standbys {
		err := Settle(ctx, s)
		if err != nil { // one passing error is not worth a whole copy
			err = Settle(ctx, s)
		}
		if err != nil && ctx.Err() == nil && s.State().Applying && !errors.Is(err, volume.ErrOffline) {
			// The primary is there, and is now the surer way to a whole copy.
			klog.ErrorS(err, "Cannot apply a standby's journal, so it is compared anew", "volume", s.ID())
			err = dropTo(s, nil)
		}
		if err != nil {
			return err
		}
		if whole := s.State().Whole; whole != nil {
			generations[i].ID = whole.ID
			if whole.Token == r.Token && whole.Source == r.Sources[i] {
				generations[i].Age = max(time.Since(whole.Time), 1)
			}
		}
	}
	return r.wire.writeJSON(kindHave, 0, generations)
}

func (r *Receiver) next(ctx context.Context) error {
	h, data, err := r.wire.read()
	if err != nil {
		return err
	}
	var recipe mirror.Recipe
	var c generation
	switch member := int(h.Member); {
	case member >= len(r.Standbys):
	case h.Kind == kindSurvey && json.Unmarshal(data, &recipe) == nil && recipe.Valid():
		if err := r.Standbys[member].Read(func(from tree.Place) error {
			return mirror.Survey(ctx, from, recipe, dataWriter{r.wire})
		}); err != nil {
			return err
		}
		return r.wire.write(kindEnd, member, nil)
	case h.Kind == kindPass:
		return r.takePass(ctx, member)
	case h.Kind == kindReady:
		r.ready = time.Now()
		return r.wire.write(kindEnd, 0, nil)
	case h.Kind == kindAbort:
		return r.settleAll(ctx)
	case h.Kind == kindCommit && json.Unmarshal(data, &c) == nil && c.ID != "" && len(c.ID)+len(c.Final) < 1000 &&
		len(c.Bytes) == len(r.Standbys):
		return r.commit(ctx, c)
	}
	return errGarbled
}

func (r *Receiver) takePass(ctx context.Context, member int) (err error) {
	s, from := r.Standbys[member], &dataReader{wire: r.wire}
	if s.State().Whole == nil {
		return applyAtOnce(ctx, s, from)
	}
	journal := r.journals[member]
	if journal == nil {
		journal = &openJournal{}
		if journal.reserve, journal.end, err = s.Grant(); err != nil {
			return err
		}
		r.journals[member] = journal
	}
	if journal.passes++; journal.passes > maxPasses {
		return errGarbled
	}
	return journal.addPass(s, from)
}

func applyAtOnce(ctx context.Context, s Standby, from io.Reader) error {
	err := s.Write(ctx, true, func(to tree.Place, options mirror.Options) error {
		if err := stream.Replay(ctx, decompress(from), to, options); err != nil {
			return err
		}
		_, err := io.Copy(io.Discard, from)
		return err
	})
	if !errors.Is(err, volume.ErrOutOfRange) {
		return err
	}
	// Old files that the pass had yet to reach may take the room, and would do so at every try.
	return errors.Join(err, s.Write(ctx, false, func(to tree.Place, options mirror.Options) error {
		if to.Name != "" {
			return nil
		}
		return mirror.NewTarget(to, options).Empty(ctx)
	}))
}

func (r *Receiver) commit(ctx context.Context, c generation) error {
	next := volume.Generation{ID: c.ID, Time: r.ready.Add(-max(c.Age, 0)).UTC(), Token: r.Token, Final: c.Final}
	for i, s := range r.Standbys {
		next.Group = append(next.Group, s.ID())
		if journal := r.journals[i]; journal != nil {
			if err := journal.seal(s, c.Bytes[i]); err != nil {
				return err
			}
		}
	}
	for i, s := range r.Standbys {
		next.Source = r.Sources[i]
		if err := s.Save(volume.StandbyCopy{Whole: s.State().Whole, Next: new(next)}); err != nil {
			return err
		}
	}
	if err := r.settleAll(ctx); err != nil {
		return err
	}
	r.Committed()
	return r.wire.write(kindEnd, 0, nil)
}

func (r *Receiver) settleAll(ctx context.Context) error {
	defer r.endGrants()
	for _, s := range r.Standbys {
		if err := Settle(ctx, s); err != nil {
			return err
		}
	}
	return nil
}
