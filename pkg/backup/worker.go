package backup

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/restic/storage"
)

const (
	// workerName is the first argument under which this program is a worker.
	workerName    = "localpath-csi-backup"
	progressEvery = 200 * time.Millisecond
	// Most of the heap is the index and buffers, which hold no pointers and are quick to collect.
	gcPercent = 20
	// From the commit on the index is at its largest, and less garbage is made.
	lateGCPercent = 8
)

// init makes every program that links this package able to act as its own worker.
func init() {
	if len(os.Args) == 1 && os.Args[0] == workerName {
		debug.SetGCPercent(gcPercent)
		// If memory runs out, the kernel is to take this process and not the driver or a pod.
		_ = os.WriteFile("/proc/self/oom_score_adj", []byte("1000"), 0)
		serve()
		os.Exit(0)
	}
}

// worker is the child's end.
type worker struct {
	Client
	members []*member
	ctx     context.Context // ends with the input
	remote  storage.Storage

	reporting sync.Mutex
	asking    sync.Mutex // for room
	answers   chan *failure

	stage        atomic.Value
	bytes, total atomic.Int64

	capture
}

// running is an order, and what ends when that is aborted.
type running struct {
	order
	ctx context.Context
}

func serve() {
	input := json.NewDecoder(os.Stdin)
	var j job
	if input.Decode(&j) != nil {
		return
	}
	ctx, stop := context.WithCancel(context.Background())
	w := &worker{Client: j.Client, ctx: ctx, answers: make(chan *failure, 1)}
	var openErr error
	for i, m := range j.Members {
		opened, err := w.newMember(i, m)
		w.members, openErr = append(w.members, opened), errors.Join(openErr, err)
	}
	orders := make(chan running, 1)
	go func() {
		defer close(orders)
		defer stop()
		w.listen(input, orders)
	}()
	go w.reportProgress()
	for o := range orders {
		done, err := outcome{}, openErr
		if err == nil {
			done, err = w.carryOut(o.ctx, o.order)
		}
		done.Failure = failureOf(err)
		w.report(report{Outcome: &done})
	}
	time.AfterFunc(stopTimeout, func() { os.Exit(1) })
	for _, m := range w.members {
		m.unlock()
	}
}

func (w *worker) listen(input *json.Decoder, orders chan<- running) {
	cancel := func() {}
	for {
		var o order
		if input.Decode(&o) != nil {
			cancel()
			return
		}
		switch o.Verb {
		case abort:
			cancel()
		case answerRoom:
			w.answers <- o.Refusal
		default:
			cancel()
			ctx, cancelThis := context.WithCancel(w.ctx)
			cancel = cancelThis
			orders <- running{o, ctx}
		}
	}
}

func (w *worker) carryOut(ctx context.Context, o order) (done outcome, err error) {
	if w.over && o.Verb != prune {
		return done, errors.New("the capture is over")
	}
	switch o.Verb {
	case list:
		done.Listings, err = w.list(ctx)
	case restorePoint:
		err = w.restore(ctx, o.Point)
	case verify:
		done.Findings, err = w.verify(ctx)
	case renew:
		err = w.renew(ctx)
	case begin:
		err = w.begin(ctx, o.TakeOver)
	case pass:
		done.Yes, err = w.pass(ctx, o.Mode)
	case hasRead:
		done.Yes = w.hasRead(o.Files)
	case commit:
		done.Points, done.Warnings, err = w.commit(ctx)
	default:
		err = w.prune(ctx)
	}
	return done, err
}

func (w *worker) report(r report) {
	w.reporting.Lock()
	defer w.reporting.Unlock()
	_ = json.NewEncoder(os.Stdout).Encode(r) // if the parent is gone, the input has ended too
}

func (w *worker) enter(stage Stage, total int64) {
	w.bytes.Store(0)
	w.total.Store(total)
	w.stage.Store(stage)
}

func (w *worker) advance(bytes int64) { w.bytes.Add(bytes) }

func (w *worker) reportProgress() {
	var last Progress
	for range time.Tick(progressEvery) {
		stage, _ := w.stage.Load().(Stage)
		if now := (Progress{stage, w.bytes.Load(), w.total.Load()}); now != last {
			last = now
			w.report(report{Progress: &now})
		}
	}
}

func (w *worker) newMember(number int, from jobMember) (m *member, err error) {
	m = &member{Member: from.Member}
	m.Reserve, m.Place.Name = (&room{worker: w, member: number}).reserve, from.PlaceName
	if from.HistoryFd != 0 {
		m.History, err = linux.OpenDir(linux.ProcPath(from.HistoryFd), nil)
	}
	if from.PlaceFd != 0 && err == nil {
		m.Place.Dir = linux.DirOf(from.PlaceFd, linux.ProcPath(from.PlaceFd)) // root may not be let in again
	}
	return m, err
}

// Room is asked for ahead, so that few writes wait for the parent: a sixteenth of what has been taken, up to this.
const maxRoomAhead = 16 << 20

// room is one member's share of its disk.
type room struct {
	worker       *worker
	member       int
	taken, ahead int64
}

func (r *room) reserve(bytes int64, shared bool) error {
	w := r.worker
	w.asking.Lock()
	defer w.asking.Unlock()
	if shared {
		return r.ask(bytes, true)
	}
	if bytes > r.ahead {
		more := bytes - r.ahead + min(r.taken/16, maxRoomAhead)
		if err := r.ask(more, false); err != nil {
			return err
		}
		r.taken, r.ahead = r.taken+more, r.ahead+more
	}
	r.ahead -= bytes
	return nil
}

func (r *room) ask(bytes int64, shared bool) error {
	w := r.worker
	w.report(report{Room: &roomRequest{r.member, bytes, shared}})
	select {
	case refusal := <-w.answers:
		return refusal.asError()
	case <-w.ctx.Done():
		return w.ctx.Err()
	}
}
