package standby

import (
	"context"
	"errors"
	"io"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// An old copy of the volume leaves its name within this time, unless it is there to stay.
const maxBusy = 3 * time.Minute

// kept is what this node knows of a standby beside its record. It is under Service.mu.
type kept struct {
	source  volume.ID
	token   string
	since   time.Time // when this driver learnt of that assignment
	heard   time.Time // the last ping
	ran     time.Time // the last other sign that the primary may be running
	refusal error
	// busySince is when the copy's name was first found taken.
	busySince time.Time
	session   *session
}

// session is the standby's end of one. Its pings end with its rounds.
type session struct {
	ctx   context.Context
	end   context.CancelFunc
	ended chan struct{}
}

// keptOf needs s.mu, as does authorize.
func (s *Service) keptOf(pv string, a *assigned) *kept {
	k := s.copies[pv]
	if k == nil {
		k = &kept{}
		s.copies[pv] = k
	}
	if k.source != a.Volume || k.token != a.Token {
		if k.session != nil {
			k.session.end()
		}
		*k = kept{source: a.Volume, token: a.Token, since: time.Now(), session: k.session}
	}
	return k
}

// authorize gives the copies that the caller is the primary of. ErrBusy, because it may have read the PVs first.
func (s *Service) authorize(peer string, r nodeapi.StandbyRequest) (copies []*kept, _ error) {
	refusal := volume.ErrBusy.Errorf("node %s is not the standby of these volumes now", s.Node)
	if len(r.Volumes) == 0 || r.Volumes[0].Volume == nil || !r.Volumes[0].Volume.ID.Valid() {
		return nil, refusal
	}
	first := s.assigned[s.pvOf(r.Volumes[0].Volume.ID)]
	if !s.isStandby(first) || first.Token != r.Token || first.primary != volume.TopologyValue(peer) {
		return nil, refusal
	}
	group := s.groupOf(first)
	if !slices.EqualFunc(group, r.Volumes, func(a *assigned, v nodeapi.MoveSource) bool {
		return v.Volume != nil && v.Volume.ID == a.Volume
	}) {
		return nil, refusal
	}
	for i, pv := range first.Group {
		if m := s.moving[pv]; m != nil && m.closed {
			return nil, refusal
		}
		copies = append(copies, s.keptOf(pv, group[i]))
	}
	return copies, nil
}

// ReceiveRounds gives the function that takes a primary's rounds. It is to be called unless ctx ends.
func (s *Service) ReceiveRounds(
	ctx context.Context, peer string, r nodeapi.StandbyRequest,
) (func(io.ReadWriteCloser) error, error) {
	own := &session{ended: make(chan struct{})}
	own.ctx, own.end = context.WithCancel(ctx)
	copies, err := s.takeOver(peer, r, own)
	var ids []volume.ID
	for i := 0; err == nil && i < len(copies); i++ {
		var id volume.ID
		id, err = s.create(own.ctx, copies[i], r.Volumes[i])
		ids = append(ids, id)
	}
	if err != nil {
		own.end()
		close(own.ended)
		return nil, err
	}
	unused := context.AfterFunc(own.ctx, func() { close(own.ended) })
	return func(conn io.ReadWriteCloser) error {
		if !unused() {
			return own.ctx.Err()
		}
		defer close(own.ended)
		defer own.end()
		defer s.wakeCopies.send()
		return s.Engine.ReceiveRounds(own.ctx, ids, r.Token, conn, s.wakeCopies.send)
	}, nil
}

// takeOver ends the sessions before this one, which may not know yet that their far end is dead.
func (s *Service) takeOver(peer string, r nodeapi.StandbyRequest, own *session) ([]*kept, error) {
	var before []*session
	s.mu.Lock()
	copies, err := s.authorize(peer, r)
	for _, k := range copies {
		before, k.session = append(before, k.session), own
	}
	s.mu.Unlock()
	for _, old := range before {
		old.endAndWait()
	}
	return copies, err
}

func (s *session) endAndWait() {
	if s != nil {
		s.end()
		<-s.ended
	}
}

func (s *session) isOpen() bool { return s != nil && s.ctx.Err() == nil }

func (s *Service) create(ctx context.Context, k *kept, source nodeapi.MoveSource) (volume.ID, error) {
	var v engine.Volume
	var err error
	if old := s.standbysByKey()[source.Volume.ID.Key()]; s.isPassedOver(old) {
		err = s.TrashPassedOver(ctx, old)
	}
	if err == nil {
		v, err = s.Engine.CreateStandby(ctx, source.Volume, source.UsedBytes)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if !errors.Is(err, volume.ErrBusy) {
		k.busySince = time.Time{}
	} else if k.busySince.IsZero() {
		k.busySince = time.Now()
	}
	if k.refusal = err; !k.busySince.IsZero() && time.Since(k.busySince) < maxBusy || ctx.Err() != nil {
		k.refusal = nil
	}
	s.wakeCopies.send()
	if err != nil {
		klog.V(1).InfoS("Cannot keep a standby", "volume", source.Volume.ID, "err", err)
		return "", err
	}
	return v.ID, nil
}

// EchoPings gives the function that answers a primary's pings. Each answer is a promise not to be promoted for
// v1alpha1.ExpiredAfter on its silence.
func (s *Service) EchoPings(peer string, r nodeapi.StandbyRequest) (func(io.ReadWriteCloser) error, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	copies, err := s.authorize(peer, r)
	if err != nil {
		return nil, err
	}
	own := copies[0].session
	if !own.isOpen() {
		return nil, volume.ErrBusy.Errorf("node %s has ended the stream of rounds", s.Node)
	}
	return func(conn io.ReadWriteCloser) error {
		defer own.end()
		defer context.AfterFunc(own.ctx, func() { _ = conn.Close() })()
		// A promotion need not wait for the network to notice a dead primary, but its journal should not lie for long.
		silence := time.AfterFunc(pingTimeout, own.end)
		defer silence.Stop()
		for buffer := []byte{0}; ; silence.Reset(pingTimeout) {
			if _, err := io.ReadFull(conn, buffer); err != nil || !s.hear(own, copies) {
				return nil // the stream of rounds tells of it
			}
			if _, err := conn.Write(buffer); err != nil {
				return err
			}
		}
	}, nil
}

func (s *Service) hear(own *session, copies []*kept) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !own.isOpen() {
		return false
	}
	for _, k := range copies {
		if k.isQuiet() {
			s.wakeCopies.send()
		}
		k.heard = time.Now()
	}
	return true
}
