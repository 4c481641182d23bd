package engine

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/soak"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

const (
	racingCallers  = 4
	callsPerCaller = 8
	roundsPerNode  = 4
	callsShown     = 60
	hardName       = "hard"
)

// history is what was asked of a node and what it answered.
type history struct {
	*node
	clock atomic.Int64

	mu    sync.Mutex
	calls []porcupine.Operation
	ids   []Source // all that the node has ever given out
}

// In each round, callers race over the same few names. Then their calls come again, one by one and in another order.
// Some order of all calls, in which each takes effect between its start and its answer, must explain every answer.
func TestConcurrentRepeatedAndReorderedCallsAgreeWithAModel(t *testing.T) {
	seed, nodes := soak.Seed(t), 2
	if soak.Long() {
		nodes = 100
	}
	for i := range nodes {
		t.Run(fmt.Sprint(i), func(t *testing.T) {
			t.Parallel()
			random := rand.New(rand.NewPCG(uint64(seed), uint64(i)))
			h := &history{
				node: startNode(t, testenv.NewFilesystemInMemory(t, []string{"ext4", "xfs"}[i%2], 2<<30).Path+"/disk"),
			}
			h.recordAlone(call{verb: "create", name: "a", size: 8 * mebibyte})
			raced := 0
			for range roundsPerNode {
				calls := h.race(random)
				raced += len(calls)
				h.recordAlone(call{verb: "list"})
				h.restart()
				for _, i := range random.Perm(len(calls)) {
					h.recordAlone(calls[i])
				}
				h.recordAlone(call{verb: "list"})
			}
			h.check()
			h.wantNoLeaks()
			soak.Survived(t, "a call that races with others for the same volumes", raced)
			soak.Survived(t, "a call that comes again, late and out of order", raced)
		})
	}
}

func (h *history) check() {
	result, info := porcupine.CheckOperationsVerbose(sequentialEngine, h.calls, 0)
	if result == porcupine.Ok {
		return
	}
	explained := slices.MaxFunc(info.PartialLinearizations()[0], func(a, b []int) int { return len(a) - len(b) })
	stuck := 0 // the calls are in the order of their answers
	for slices.Contains(explained, stuck) {
		stuck++
	}
	for _, op := range h.calls[max(stuck-callsShown, 0) : stuck+1] {
		a := as[answer](op.Output)
		h.t.Logf("%d to %d: %+v gave %+v: %v", op.Call, op.Return, op.Input, a, a.err)
	}
	h.t.Fatal("no order of the calls explains the last of these answers")
}

func (h *history) race(random *rand.Rand) []call {
	var callers sync.WaitGroup
	calls := make([][]call, racingCallers)
	for i := range calls {
		random := rand.New(rand.NewPCG(random.Uint64(), 0))
		callers.Go(func() {
			for range callsPerCaller {
				c := h.draw(random)
				calls[i] = append(calls[i], c)
				// Most calls are tried until they get their turn, as Kubernetes tries them.
				for tries := random.IntN(20); errors.Is(h.record(c), volume.ErrBusy) && tries > 0; tries-- {
					time.Sleep(time.Millisecond)
				}
			}
		})
	}
	callers.Wait()
	return slices.Concat(calls...)
}

func (h *history) draw(random *rand.Rand) call {
	h.mu.Lock()
	defer h.mu.Unlock()
	// Mostly a recent id, and now and then any. One in ten is given as the wrong sort.
	source := h.ids[len(h.ids)-1-random.IntN(min(len(h.ids), []int{4, 4, 4, len(h.ids)}[random.IntN(4)]))]
	c := call{id: source.ID, snapshot: source.Snapshot != (random.IntN(10) == 0)}
	name, size := []string{"a", "b", hardName}[random.IntN(3)], 8*mebibyte+random.Int64N(3)*pageBytes
	verbs := []string{
		"create", "create", "copy", "copy", "snapshot", "delete", "delete", "delete", "grow", "write", "write",
		"write", "read", "restore", "purge",
	}
	switch c.verb = verbs[random.IntN(len(verbs))]; c.verb {
	case "create":
		return call{verb: c.verb, name: name, size: size, kept: random.IntN(2) == 0}
	case "copy":
		c.name, c.size = name, size
	case "snapshot":
		c.name, c.snapshot = name, false
	case "grow":
		c.size = size + random.Int64N(16)*pageBytes
	case "write":
		c.text = fmt.Sprint(h.clock.Add(1), " ")
	}
	return c
}

func (h *history) recordAlone(c call) {
	c.alone = true
	_ = h.patiently(func() error { return h.record(c) }) // the model judges the answer
}

func (h *history) record(c call) error {
	start := h.clock.Add(1)
	a := h.perform(c, h.target(fmt.Sprint("pod", start)))
	end := h.clock.Add(1)
	h.mu.Lock()
	defer h.mu.Unlock()
	h.calls = append(h.calls, porcupine.Operation{Input: c, Call: start, Output: a, Return: end})
	if made := (Source{ID: a.id, Snapshot: c.verb == "snapshot"}); a.id != "" && !slices.Contains(h.ids, made) {
		h.ids = append(h.ids, made)
	}
	return a.err
}

func (h *history) perform(c call, pod string) answer {
	var v Volume
	var err error
	switch ctx := h.t.Context(); c.verb {
	case "create", "copy":
		p := promise{size: c.size, kept: c.kept}
		if c.name == hardName {
			p.kind = ext4Kind
		}
		request := h.requestFor(c.name, p)
		request.Source = Source{ID: c.id, Snapshot: c.snapshot}
		v, err = h.Create(ctx, request)
	case "snapshot":
		v, err = h.CreateSnapshot(ctx, c.name, c.id, volume.SnapshotClass{})
	case "delete":
		err = h.delete(c.id, c.snapshot)
	case "restore":
		_, err = h.Restore(ctx, c.id)
	case "purge":
		err = h.Purge(c.id)
	case "list":
		return answer{listed: h.listing()}
	default:
		return h.asPod(c, pod)
	}
	if err != nil || v.Volume == nil {
		return answer{err: err}
	}
	return answer{id: v.ID, size: v.Size}
}

// asPod mounts a volume for as long as it takes to grow, write or read it.
func (h *history) asPod(c call, pod string) (a answer) {
	if a.err = h.Publish(PublishRequest{ID: c.id, Target: pod}); a.err != nil {
		return a
	}
	switch c.verb {
	case "grow":
		a.size, a.err = h.Grow(c.id, pod, SizeRange{Required: c.size})
	case "read":
		a.content, a.err = readContent(pod + "/data")
	case "write":
		var file *os.File
		if file, a.err = os.OpenFile(pod+"/data", os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644); a.err == nil {
			_, a.err = file.WriteString(c.text)
			file.Close()
		}
	}
	if err := h.endPod(c.id, pod); err != nil {
		h.t.Error(err)
	}
	return a
}

func (h *history) listing() model {
	listed := model{}
	for where, volumes := range map[whereabouts][]Volume{
		inService: append(h.List(), h.Snapshots()...), inTrash: h.Trash(),
	} {
		for _, v := range volumes {
			found := modelled{
				name: v.Name, where: where, snapshot: v.Snapshot, kept: v.KeepSeconds != 0, source: v.Source,
				size: v.Size,
			}
			if where == inService {
				var err error
				found.content, err = h.contentOf(v)
				testenv.Must(h.t, err)
			}
			listed[v.ID] = found
		}
	}
	return listed
}
