package engine

import (
	"fmt"
	"regexp"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/tests/soak"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

// fault fails one step of what the engine does to its disks, or that step and all after it, as a crash does.
type fault struct {
	mu      sync.Mutex
	steps   []string
	failAt  int // counted from 1; 0 fails none
	err     error
	lasting bool
	strike  func() // if set, it comes before that step
}

// The rows of the soak run's table.
const (
	crashAtStep   = "a crash at one step of an operation"
	ioErrorAtStep = "EIO at one step of an operation"
	noSpaceAtStep = "ENOSPC at one step of an operation"
)

func (f *fault) hook(op, path string) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.steps = append(f.steps, op+" "+path)
	if len(f.steps) == f.failAt && f.strike != nil {
		f.strike()
	}
	if f.failAt > 0 && (len(f.steps) == f.failAt || f.lasting && len(f.steps) > f.failAt) {
		return f.err
	}
	return nil
}

// arm starts a new count, and gives the steps of the last.
func (f *fault) arm(step int) []string {
	f.mu.Lock()
	defer f.mu.Unlock()
	steps := f.steps
	f.steps, f.failAt = nil, step
	return steps
}

// become changes what the fault does.
func (f *fault) become(err error, lasting bool, strike func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.err, f.lasting, f.strike = err, lasting, strike
}

func (f *fault) struck() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.failAt > 0 && len(f.steps) >= f.failAt
}

// atEveryStep runs a scenario with each of its steps failing in turn, until one run ends untouched.
// The scenario calls during with the operation under test; afterwards faults are off and, after a crash, the engine is
// new.
func atEveryStep(t *testing.T, scenario func(n *node, during func(operation func()))) {
	for name, kind := range map[string]struct {
		row     string
		err     error
		lasting bool
	}{"crash": {
		crashAtStep, unix.EIO, true,
	}, "EIO": {ioErrorAtStep, unix.EIO, false}, "ENOSPC": {noSpaceAtStep, unix.ENOSPC, false}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			struck := 0
			defer func() { soak.Survived(t, kind.row, struck) }()
			for step, reached := 1, true; reached && !t.Failed(); step++ {
				reached = false
				t.Run(fmt.Sprint(step), func(t *testing.T) {
					f := &fault{err: kind.err, lasting: kind.lasting}
					n := newNode(t)
					n.options.hook = f.hook
					n.restart()
					scenario(n, func(operation func()) {
						f.arm(step)
						operation()
						if kind.lasting {
							n.stop()
						}
						steps := f.arm(0)
						if reached = len(steps) >= step; reached {
							struck++
							t.Log("failed: ", steps[step-1])
						}
						if kind.lasting {
							n.restart()
						}
					})
				})
			}
		})
	}
}

func TestCreateSurvivesAFaultAtEveryStep(t *testing.T) {
	atEveryStep(t, func(n *node, during func(func())) {
		neighbour := n.create("neighbour")
		var first Volume
		var err error
		during(func() { first, err = n.tryCreate("new", 1<<20) })
		if err != nil && len(n.List()) == 1 {
			n.wantOnly("neighbour")
		}
		var again Volume
		testenv.Eventually(n.t, func() (err error) { again, err = n.tryCreate("new", 1<<20); return err })
		if err == nil && again.ID != first.ID {
			n.t.Errorf("acknowledged %s, then answered %s", first.ID, again.ID)
		}
		n.wantOnly("neighbour", "new")
		n.wantIntact(neighbour)
	})
}

func TestDeleteSurvivesAFaultAtEveryStep(t *testing.T) {
	atEveryStep(t, func(n *node, during func(func())) {
		neighbour, doomed := n.create("neighbour"), n.create("doomed")
		var err error
		during(func() { err = n.Delete(doomed.ID) })
		if _, gone := n.Get(doomed.ID); gone == nil {
			if err == nil {
				n.t.Fatal("an acknowledged deletion came undone")
			}
			n.wantIntact(doomed)
		}
		if err != nil {
			testenv.Eventually(n.t, func() error { return n.Delete(doomed.ID) })
		}
		n.wantOnly("neighbour")
		n.wantIntact(neighbour)
	})
}

// A killed process keeps its unsynced writes, so only the order of steps shows that a power cut is survived.
func TestEachChangeIsSyncedBeforeTheNextDependsOnIt(t *testing.T) {
	f := &fault{}
	n := newNode(t)
	n.options.hook = f.hook
	n.restart()
	f.arm(0)
	v, err := n.tryCreate("v", 1)
	testenv.Must(t, err)
	testenv.Must(t, n.Delete(v.ID))
	n.wantOnly()
	got := regexp.MustCompile(regexp.QuoteMeta(n.disk)+`(/\.localpath/)?`).
		ReplaceAllString(strings.Join(f.arm(0), "\n"), "")
	got = strings.ReplaceAll(got, string(v.ID), "ID")
	want := strings.Join([]string{
		"write tmp/ID.json", "sync tmp/ID.json", "move tmp/ID.json", "sync volumes",
		"mkdir tmp/ID", "chown tmp/ID", "chmod tmp/ID", "sync tmp/ID", "move tmp/ID", "sync ",
		"write volumes/v.json", "sync volumes/v.json",

		"write volumes/v.json", "sync volumes/v.json",
		"move /v", "sync trash", "sync ",
		"replace volumes/v.json", "sync trash", "sync volumes",
		"remove trash/ID", "sync trash", "unlink trash/ID.json",
	}, "\n")
	if got != want {
		t.Errorf("the steps were:\n%s\nwant:\n%s", got, want)
	}
}
