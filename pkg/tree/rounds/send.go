package rounds

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"io"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/klauspost/compress/s2"
	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/pkg/tree/stream"
)

var errOutgrown = errors.New("the volume has grown much, so its standby is compared in larger blocks")

// Memory is what a primary knows of one standby, from one connection to the next. One Sender uses it at a time.
type Memory struct {
	// Contents is by generation. It has two while a commit is not answered.
	Contents map[string]mirror.Contents
	Bytes    int64 // about what the volume holds
}

// Sender is the primary's end.
type Sender struct {
	// Found is the instant that all standbys held at the start, of these volumes and under this token, or zero.
	Found time.Time

	wire    *wire
	members []*member
	broken  error
}

type member struct {
	memory *Memory
	held   mirror.Contents // by the standby's data
	direct bool            // it has no generation, so each pass changes that

	busyBytes int64 // of the files that the last paused pass had to take
	tooSlow   bool  // for a pause, at some time
}

// Connect finds out what the standbys hold. Closing the connection ends any call.
func Connect(conn io.ReadWriteCloser, memories []*Memory) (*Sender, error) {
	s := &Sender{wire: newWire(conn)}
	var generations []generation
	text, err := s.wire.expect(kindHave)
	if err != nil {
		return nil, err
	}
	if json.Unmarshal(text, &generations) != nil || len(generations) != len(memories) {
		return nil, errGarbled
	}
	if first := generations[0]; !slices.ContainsFunc(generations, func(g generation) bool {
		return g.ID != first.ID || g.Age <= 0
	}) {
		s.Found = time.Now().Add(-first.Age)
	}
	for i, memory := range memories {
		held, known := memory.Contents[generations[i].ID]
		if memory.Contents = nil; !known {
			if held, err = s.survey(i, mirror.NewRecipe(memory.Bytes)); err != nil {
				return nil, err
			}
		}
		m := &member{memory: memory, held: held, direct: generations[i].ID == "", busyBytes: memory.Bytes}
		if memory.Contents = map[string]mirror.Contents{}; !m.direct {
			memory.Contents[generations[i].ID] = held
		}
		s.members = append(s.members, m)
	}
	return s, nil
}

func (s *Sender) survey(member int, recipe mirror.Recipe) (mirror.Contents, error) {
	if err := s.wire.writeJSON(kindSurvey, member, recipe); err != nil {
		return mirror.Contents{}, err
	}
	return mirror.ReadContents(&dataReader{wire: s.wire}, recipe)
}

// Broken says why the Sender is of no more use, or gives nil.
func (s *Sender) Broken() error { return s.broken }

// fail ends the connection, and prefers the standby's reason to what followed from that.
func (s *Sender) fail(cause error) error {
	if s.broken == nil {
		const answerTimeout = 100 * time.Millisecond
		defer time.AfterFunc(answerTimeout, func() { _ = s.wire.conn.Close() }).Stop()
		if _, _, err := s.wire.read(); errors.As(err, new(standbyError)) {
			cause = err
		}
		s.broken = cause
		_ = s.wire.conn.Close()
	}
	return s.broken
}

// Source is one member as a round reads it.
type Source struct {
	From      tree.Place
	MmapTimes mirror.MmapTimes
	// Scratch takes what a paused pass finds, so that no pause waits for the network. Reserve comes before a write.
	Scratch *linux.Dir
	Reserve func(bytes int64, shared bool) error
	// ReflinkFrom is how much a pause must have to read before reflinks are used. They slow the writes that follow.
	ReflinkFrom int64
}

// A Round makes passes, and ends with Commit or Abort. Flush comes before Commit, while its sources are open.
type Round struct {
	// Stopped says that a Held pass keeps no writer waiting.
	Stopped bool
	// Busy says that the last round needed a pause, so a second pass without one is not worth a try.
	Busy bool

	*Sender
	ctx     context.Context
	sources []Source
	sent    []mirror.Contents // what each standby holds with the passes that it has been sent
	spooled []spooled         // the last pass, if it was paused
	began   time.Time         // the last pass
	before  int64             // bytes on the wire

	passBytes, sourceBytes []int64 // by member

	mu   sync.Mutex
	read []linux.FileID
}

type spooled struct {
	member    int
	file      *os.File
	recording *stream.Recording
	contents  mirror.Contents
}

// Begin starts a round.
func (s *Sender) Begin(ctx context.Context, sources []Source) *Round {
	r := &Round{Sender: s, ctx: ctx, sources: sources, before: s.wire.sent}
	r.passBytes, r.sourceBytes = make([]int64, len(sources)), make([]int64, len(sources))
	for _, m := range s.members {
		r.sent = append(r.sent, m.held)
	}
	return r
}

// Pass reports whether the passes so far give one instant of all members.
func (r *Round) Pass(ctx context.Context, mode mirror.Mode) (exact bool, _ error) {
	r.dropSpool()
	for _, contents := range r.sent {
		if mode == mirror.Live {
			time.Sleep(time.Until(contents.QuietAt()))
		}
	}
	r.began, r.read, exact = time.Now(), nil, true
	// Or a later member could take a write through a mapping, unseen, after an earlier one was read.
	for _, source := range r.sources[1:] {
		if mode != mirror.Held {
			if err := source.From.Dir.SyncFilesystem(); err != nil {
				return false, err
			}
		}
	}
	for i, source := range r.sources {
		options := mirror.Options{MmapTimes: source.MmapTimes, Start: r.began}
		if options.MmapTimes == mirror.MmapTimesOnFlush { // the flush would come after the start, and pass for a write
			options.MmapTimes = mirror.MmapTimesUnknown
		}
		if mode != mirror.Live {
			options.OnRead = r.noteRead
		} else if r.reflinks(i) { // the pause will take them at once, however large they are
			options.PostponeFrom = stream.MinReflinkBytes
		}
		pass := r.sendPass
		if mode == mirror.Held && !r.Stopped {
			pass = r.spoolPass
		}
		result, err := pass(ctx, i, mode, options)
		if err != nil {
			return false, err
		}
		exact, r.sourceBytes[i] = exact && result.Exact, result.Bytes
	}
	if mode == mirror.Live && !exact {
		return false, r.flushForReflinks()
	}
	return exact, nil
}

// PausesEarly is for the search for an instant.
func (r *Round) PausesEarly() bool { return r.Busy }

func (r *Round) noteRead(file linux.FileID) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.read = append(r.read, file)
}

// HasRead reports whether the last pass, which was not Live, has read any of these files.
func (r *Round) HasRead(_ context.Context, files []linux.FileID) (bool, error) {
	return sets.New(files...).HasAny(r.read...), nil
}

// passWriter announces a pass at its first byte, so one that has found no change costs the standby nothing.
type passWriter struct {
	*Round
	member     int
	compressor *s2.Writer // nil until then
}

func (p *passWriter) Write(data []byte) (int, error) {
	if p.compressor == nil {
		p.compressor = s2.NewWriter(dataWriter{p.wire}, s2.WriterConcurrency(1), s2.WriterBlockSize(compressedBlock))
		if err := p.wire.write(kindPass, p.member, nil); err != nil {
			return 0, err
		}
	}
	p.passBytes[p.member] += int64(len(data))
	return p.compressor.Write(data)
}

func (p *passWriter) end() error {
	if err := p.compressor.Close(); err != nil {
		return err
	}
	return p.wire.write(kindEnd, p.member, nil)
}

func (r *Round) sendPass(ctx context.Context, i int, mode mirror.Mode, options mirror.Options) (mirror.Result, error) {
	to := &passWriter{Round: r, member: i}
	recording := stream.NewRecording(ctx, to)
	defer context.AfterFunc(ctx, func() { _ = r.wire.conn.Close() })()
	contents, result, err := r.sent[i].Pass(ctx, r.sources[i].From, recording, mode, options)
	if err == nil && (result.Changed > 0 || to.compressor != nil) {
		if err = recording.Finish(); err == nil {
			err = to.end()
		}
	}
	if err != nil {
		return result, r.fail(err)
	}
	r.sent[i] = contents
	return result, nil
}

func (r *Round) spoolPass(ctx context.Context, i int, mode mirror.Mode, options mirror.Options) (mirror.Result, error) {
	source := r.sources[i]
	file, err := source.Scratch.Open("spool", os.O_RDWR|os.O_CREATE|os.O_TRUNC)
	if err != nil {
		return mirror.Result{}, err
	}
	r.spooled = append(r.spooled, spooled{member: i, file: file})
	s := &r.spooled[len(r.spooled)-1]
	s.recording = stream.NewRecording(r.ctx, reserving{file, source.Reserve})
	if r.reflinks(i) {
		s.recording.ReflinkIn, s.recording.Reserve = source.Scratch, source.Reserve
	}
	if err := unix.Unlinkat(source.Scratch.Fd(), "spool", 0); err != nil {
		return mirror.Result{}, err
	}
	var result mirror.Result
	s.contents, result, err = r.sent[i].Pass(ctx, source.From, s.recording, mode, options)
	if m := r.members[i]; err == nil {
		m.busyBytes = result.ChangedBytes
	} else {
		m.tooSlow = true
	}
	return result, err
}

func (r *Round) dropSpool() {
	for _, s := range r.spooled {
		s.recording.Close()
		s.file.Close()
	}
	r.spooled = nil
}

// Flush sends the last pass, if that was paused.
func (r *Round) Flush() error {
	defer r.dropSpool()
	defer context.AfterFunc(r.ctx, func() { _ = r.wire.conn.Close() })()
	for _, s := range r.spooled {
		if err := s.recording.Finish(); err != nil {
			return err
		}
	}
	for _, s := range r.spooled {
		to := &passWriter{Round: r, member: s.member}
		_, err := io.CopyBuffer(to, io.NewSectionReader(s.file, 0, 1<<62), make([]byte, compressedBlock))
		if err == nil {
			err = to.end()
		}
		if err != nil {
			return r.fail(err)
		}
		r.sent[s.member] = s.contents
	}
	return nil
}

// Commit returns once every standby holds the instant of the last pass, which was exact.
func (r *Round) Commit(final string) (instant time.Time, sentBytes int64, _ error) {
	// The age counts from the answer, so the time that the standby takes for the passes cannot make it seem younger.
	if err := r.ask(kindReady, nil); err != nil {
		return instant, 0, err
	}
	id := rand.Text()
	for i, m := range r.members {
		m.memory.Contents[id] = r.sent[i]
	}
	if err := r.ask(kindCommit, generation{id, time.Since(r.began), final, r.passBytes}); err != nil {
		return instant, 0, err
	}
	for i, m := range r.members {
		m.held, m.direct, m.memory.Contents = r.sent[i], false, map[string]mirror.Contents{id: r.sent[i]}
		if m.held.Recipe.Outgrown(r.sourceBytes[i]) {
			m.memory.Contents, m.memory.Bytes, r.broken = nil, r.sourceBytes[i], errOutgrown
		}
	}
	return r.began, r.wire.sent - r.before, nil
}

func (s *Sender) ask(k kind, value any) error {
	err := s.wire.writeJSON(k, 0, value)
	if err == nil {
		_, err = s.wire.expect(kindEnd)
	}
	if err != nil {
		return s.fail(err)
	}
	return nil
}

// Abort leaves each standby with the generation that it had.
func (r *Round) Abort() {
	r.dropSpool()
	if err := r.wire.write(kindAbort, 0, nil); err != nil {
		_ = r.fail(err)
	}
	for i, m := range r.members {
		if m.direct {
			m.held = r.sent[i]
		}
	}
}
