package engine

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"os"
	"time"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/engine/capture"
	"github.com/localpath-csi/localpath-csi/pkg/engine/catalog"
	"github.com/localpath-csi/localpath-csi/pkg/engine/pool"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/pkg/tree/rounds"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// About so much is summed in a second of a pause.
const readInASecond = 2 << 30

// Round is what one round has cost.
type Round struct {
	Instant   time.Time // with a monotonic reading
	Paused    time.Duration
	SentBytes int64
}

// A RoundSender keeps the standbys of a group up to date. Its methods are called one at a time.
type RoundSender interface {
	// Round returns once the standbys hold a new instant. One that fails still gives its pause.
	Round(context.Context) (Round, error)
	// LastRound is for volumes that are fenced and have no writer, and gives ErrBusy until then. It marks the
	// generation as final for a move.
	LastRound(ctx context.Context, move string, holder func(string)) error
	// Found is the instant that the standbys held before the first round, or zero.
	Found() time.Time
	// Broken says why a new RoundSender is needed, or gives nil.
	Broken() error
}

// SendRounds talks to a ReceiveRounds until conn is closed. The group is as the standby has been told of it.
// A volume has one RoundSender at a time.
func (e *Engine) SendRounds(group []*volume.Volume, conn io.ReadWriteCloser) (RoundSender, error) {
	s := &roundSender{e: e}
	var memories []*rounds.Memory
	for _, told := range group {
		err := e.pool.With(told.ID, catalog.InService, func(store *pool.Store, record *volume.Volume) error {
			v, memory := describe(store, record), e.memoryOf(store, told.ID)
			if memory.Bytes = max(memory.Bytes, v.UsedBytes); v.Unmeasured {
				memory.Bytes = max(memory.Bytes, v.Size)
			}
			memories, s.stores = append(memories, memory), append(s.stores, store)
			return nil
		})
		if err != nil {
			return nil, err
		}
		s.ids, s.sizes = append(s.ids, told.ID), append(s.sizes, told.Size)
	}
	var err error
	s.sender, err = rounds.Connect(conn, memories)
	return s, err
}

type roundSender struct {
	e      *Engine
	ids    []volume.ID
	sizes  []int64 // that the standbys have
	stores []*pool.Store
	sender *rounds.Sender
	stale  error
	busy   bool
}

func (s *roundSender) Found() time.Time { return s.sender.Found }

func (s *roundSender) Broken() error { return cmp.Or(s.stale, s.sender.Broken()) }

func (s *roundSender) Round(ctx context.Context) (result Round, _ error) {
	var round *rounds.Round
	err := s.e.Capture(ctx, s.ids, func(ctx context.Context, all []Captured, find FindInstant) (err error) {
		if round, err = s.begin(ctx, all); err != nil {
			return err
		}
		round.Busy = s.busy
		result.Paused, err = find(ctx, round)
		if s.busy = result.Paused > 0; err != nil {
			return err
		}
		return round.Flush()
	})
	if err == nil {
		result.Instant, result.SentBytes, err = round.Commit("")
	} else if round != nil {
		round.Abort()
	}
	return result, err
}

func (s *roundSender) begin(ctx context.Context, all []Captured) (*rounds.Round, error) {
	var sources []rounds.Source
	for i, c := range all {
		if c.Size != s.sizes[i] {
			s.stale = volume.ErrBusy.Errorf("volume %s has grown, and its standby is to grow first", c.ID)
		} else if !s.e.isStillOn(s.stores[i], c.ID) {
			s.stale = volume.ErrBusy.Errorf("the disk of volume %s was away, so its standby is compared anew", c.ID)
		}
		if s.stale != nil {
			return nil, s.stale
		}
		sources = append(sources, rounds.Source{
			From: c.From, MmapTimes: c.MmapTimes, Scratch: c.History, Reserve: c.Reserve, ReflinkFrom: readInASecond,
		})
	}
	return s.sender.Begin(ctx, sources), nil
}

func (s *roundSender) LastRound(ctx context.Context, move string, holder func(string)) error {
	origins := make([]*capture.Origin, len(s.ids))
	for i, id := range s.ids {
		o, err := s.e.captures.Pin(ctx, Source{ID: id})
		if err != nil {
			return err
		}
		defer o.Unpin()
		origins[i] = o
	}
	if err := checkStopped(ctx, origins, holder); err != nil {
		return err
	}
	var round *rounds.Round
	err := capture.OpenTogether(ctx, origins, func(ctx context.Context, all []capture.Content, _ FindInstant) error {
		return s.lastPass(ctx, origins, all, &round)
	})
	for _, o := range origins {
		// Each change of state replaces the record in memory.
		if now, failure := o.Store.Get(o.Volume.ID, catalog.Any); failure != nil || now != o.Volume {
			err = cmp.Or(err, volume.ErrRefused.Errorf("volume %s was put back in service", o.Volume.ID))
		}
	}
	if err == nil {
		_, _, err = round.Commit(move)
	} else if round != nil {
		round.Abort()
	}
	return err
}

func (s *roundSender) lastPass(
	ctx context.Context, origins []*capture.Origin, contents []capture.Content, round **rounds.Round,
) (err error) {
	var all []Captured
	for i, o := range origins {
		if err := o.Store.WithData(o.Volume, backend.Backend.Flush); err != nil {
			return err
		}
		all = append(all, Captured{Volume: describe(o.Store, o.Volume), Content: contents[i]})
	}
	if *round, err = s.begin(ctx, all); err != nil {
		return err
	}
	(*round).Stopped = true
	exact, err := (*round).Pass(ctx, mirror.Held)
	if err == nil && !exact {
		return capture.ErrOutsideWriter
	}
	return err
}

func checkStopped(ctx context.Context, origins []*capture.Origin, tell func(holder string)) error {
	for _, o := range origins {
		if o.Volume.State != volume.Fenced {
			return volume.ErrBusy.Errorf("volume %s is not fenced", o.Volume.ID)
		}
		holder, err := o.Holder(ctx)
		if err != nil {
			return err
		}
		if tell(holder); holder != "" {
			return volume.ErrBusy.Errorf("volume %s is in use: %s", o.Volume.ID, holder)
		}
	}
	return nil
}

// A memory is in this file of the volume's history from a clean stop to the next start, which saves both nodes from
// reading all the data. It is not synced, and counts for nothing after a reboot: a power cut can keep a write, and
// lose its file's times.
const memoryFile = "standby-contents"

type memoryHeader struct {
	Boot       string        `json:"boot"`
	Generation string        `json:"generation"`
	Recipe     mirror.Recipe `json:"recipe"`
}

// roundMemory lasts as long as its disk stays open. One that has been away is as after a power cut.
type roundMemory struct {
	rounds.Memory
	store *pool.Store
}

func (e *Engine) memoryOf(s *pool.Store, id volume.ID) *rounds.Memory {
	found, known := e.memories.Load(id)
	if memory, _ := found.(*roundMemory); known && memory.store == s {
		return &memory.Memory
	}
	memory := &roundMemory{store: s}
	e.memories.Store(id, memory)
	if !known { // without the file there is a survey
		_ = e.WithHistory(id, func(history *linux.Dir) error { return loadMemory(history, &memory.Memory) })
	}
	return &memory.Memory
}

func (e *Engine) isStillOn(s *pool.Store, id volume.ID) bool {
	now, err := e.pool.Acquire(id)
	if err == nil {
		now.Release()
	}
	return err == nil && now == s
}

// ForgetRounds frees the memory of a volume that has no standby any more.
func (e *Engine) ForgetRounds(id volume.ID) { e.memories.Delete(id) }

func loadMemory(history *linux.Dir, into *rounds.Memory) error {
	file, err := history.Open(memoryFile, os.O_RDONLY)
	if err != nil {
		return err
	}
	defer file.Close()
	from := bufio.NewReader(file)
	line, readErr := from.ReadSlice('\n')
	boot, bootErr := linux.BootID()
	var header memoryHeader
	err = errors.Join(readErr, bootErr, json.Unmarshal(line, &header), history.Unlink(memoryFile))
	if err != nil || header.Boot != boot || !header.Recipe.Valid() {
		return err
	}
	contents, err := mirror.ReadContents(from, header.Recipe)
	if err == nil {
		into.Contents = map[string]mirror.Contents{header.Generation: contents}
	}
	return err
}

// storeMemories follows the end of every RoundSender.
func (e *Engine) storeMemories() {
	for key, value := range e.memories.Range {
		id, _ := key.(volume.ID)
		memory, _ := value.(*roundMemory)
		if !e.isStillOn(memory.store, id) {
			continue
		}
		for generation, contents := range memory.Contents {
			err := e.WithHistory(id, func(in *linux.Dir) error { return storeMemory(in, generation, contents) })
			if err != nil {
				klog.V(1).InfoS("Cannot store what a standby holds, so it will be surveyed", "volume", id, "err", err)
			}
		}
	}
}

func storeMemory(history *linux.Dir, generation string, contents mirror.Contents) error {
	const draft = memoryFile + ".new"
	file, err := history.Open(draft, os.O_WRONLY|os.O_CREATE|os.O_TRUNC)
	if err != nil {
		return err
	}
	boot, err := linux.BootID()
	header := memoryHeader{Boot: boot, Generation: generation, Recipe: contents.Recipe}
	if err := errors.Join(err, json.NewEncoder(file).Encode(header), contents.Write(file), file.Close()); err != nil {
		return errors.Join(err, history.Unlink(draft))
	}
	return history.Replace(draft, history, memoryFile)
}
