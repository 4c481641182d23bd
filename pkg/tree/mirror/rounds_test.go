package mirror_test

import (
	"bytes"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/pkg/tree/rounds"
	"github.com/localpath-csi/localpath-csi/pkg/tree/stream"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/soak"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
	"github.com/localpath-csi/localpath-csi/tests/treetest"
)

const filledBytes = 4 << 20

// eachFilled gives a tree and a raw image, each with a large file of that many bytes of data.
func eachFilled(t *testing.T, test func(t *testing.T, l *link, large string)) {
	for name, imageBytes := range map[string]int{"tree": 0, "image": 4 * filledBytes} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l := newLink(t, testenv.NewFilesystemInMemory(t, "ext4", 1<<30).Path, imageBytes)
			large := l.Source + "/image"
			testenv.Must(t, treetest.Overwrite(large, noise(rand.New(rand.NewPCG(1, 1)), filledBytes), 0))
			for i := 0; imageBytes == 0 && i < 200; i++ {
				testenv.Write(t, fmt.Sprint(l.Source, "/", i%10, "/", i), "small")
			}
			l.connect()
			test(t, l, large)
		})
	}
}

// wouldRead counts the file data that the next pass reads.
func (l *link) wouldRead(mode mirror.Mode) int64 {
	var read atomic.Int64
	_, _, err := l.memory.Contents[l.state.Whole.ID].Pass(l.t.Context(), l.From,
		stream.NewRecording(l.t.Context(), io.Discard), mode,
		mirror.Options{Progress: func(bytes int64) { read.Add(bytes) }})
	testenv.Must(l.t, err)
	return read.Load()
}

func TestARoundCostsWhatHasChanged(t *testing.T) {
	eachFilled(t, func(t *testing.T, l *link, large string) {
		want := func(what string, got, most int64) {
			t.Helper()
			if got > most {
				t.Errorf("%s: %d bytes, want at most %d", what, got, most)
			}
		}
		want("the first round", l.round(mirror.Idle), filledBytes+64<<10)
		for i, mode := range []mirror.Mode{mirror.Idle, mirror.Live, mirror.Held} {
			want("an idle round reads", l.wouldRead(mode), 0)
			want("an idle round", l.round(mode), 200)
			l.wantCaughtUp() // this reads an image ahead, where it was never written
			testenv.Must(t, treetest.Overwrite(large, []byte("changed"), int64(i)<<20))
			want("a round after one write", l.round(mode), mirror.BlockBytes+1000)
			want("the round after that", l.round(mirror.Idle), 1000)
		}
		l.storeMemory()
		l.connect()
		want("a round with the stored memory reads", l.wouldRead(mirror.Live), 0)
		l.memory.Contents = nil
		l.connect()
		want("a round after a survey", l.round(mirror.Live), 64<<10)
		l.wantCaughtUp()
	})
}

func TestAFirstCopyThatIsCutGoesOnFromThere(t *testing.T) {
	eachFilled(t, func(t *testing.T, l *link, _ string) {
		l.tap.limit = filledBytes * 9 / 10
		if _, err := l.begin().Pass(t.Context(), mirror.Idle); err == nil || l.sender.Broken() == nil {
			t.Fatalf("the pass gave %v", err)
		}
		l.connect()
		if sent := l.round(mirror.Idle); sent > filledBytes/5 {
			t.Errorf("the rest took %d bytes", sent)
		}
		l.wantCaughtUp()
	})
}

func TestASlowStandbyDoesNotPassForAYoungOne(t *testing.T) {
	l := newLink(t, testenv.NewFilesystemInMemory(t, "ext4", 64<<20).Path, 0)
	l.delay = 200 * time.Millisecond
	l.connect()
	r := l.begin()
	l.pass(r, mirror.Idle)
	instant, _, err := r.Commit("")
	if testenv.Must(t, err); l.state.Whole.Time.Sub(instant) > time.Millisecond {
		t.Errorf("it claims to be %s younger than it is", l.state.Whole.Time.Sub(instant))
	}
}

// recorded is a connection that has only so much to say.
type recorded struct{ io.Reader }

func (recorded) Write(p []byte) (int, error) { return len(p), nil }
func (recorded) Close() error                { return nil }

func TestAGarbledOrTruncatedRoundLeavesTheLastGeneration(t *testing.T) {
	l := newLink(t, testenv.NewFilesystemInMemory(t, "ext4", 64<<20).Path, 0)
	fill := func(text string) {
		testenv.Write(t, l.Source+"/directory/"+text, text)
		testenv.Write(t, l.Source+"/file", text)
	}
	fill("old")
	l.connect()
	l.round(mirror.Idle)
	state := l.state
	l.connect()
	fill("new")
	l.round(mirror.Idle)
	l.hangUp()
	round := l.tap.written

	// Another standby has that first generation, and hears the second round.
	other := newLink(t, l.Base, 0)
	other.state = state
	testenv.Write(t, other.Destination+"/file", "old")
	whole := other.inventory(other.Destination)
	random := rand.New(rand.NewPCG(uint64(soak.Seed(t)), 0))
	for at := range round {
		garbled := slices.Clone(round)
		garbled[at] ^= 1 << random.IntN(8)
		for _, heard := range [][]byte{round[:at], garbled} {
			if other.receive(recorded{bytes.NewReader(heard)}) == nil {
				t.Fatal("it ended without an error")
			}
			testenv.Must(t, rounds.Settle(t.Context(), other.standby))
			if other.state != (volume.StandbyCopy{Whole: state.Whole}) {
				t.Fatalf("with damage at byte %d of %d it has %+v", at, len(round), other.state)
			}
		}
	}
	other.wantHeld(whole)
	testenv.Must(t, testenv.Holds(other.Base+"/journal"))
	_ = other.receive(recorded{bytes.NewReader(round)})
	testenv.WantFile(t, other.Destination+"/file", "new")
}

func TestAStandbyWhoseJournalCannotBeAppliedIsComparedAnew(t *testing.T) {
	eachFilled(t, func(t *testing.T, l *link, large string) {
		l.round(mirror.Idle)
		l.hangUp()
		l.state.Next, l.state.Applying = &volume.Generation{ID: "next"}, true
		testenv.Write(t, l.Base+"/journal/pass-000001", "damaged")
		testenv.Must(t, treetest.Overwrite(strings.Replace(large, l.Source, l.Destination, 1), []byte("half"), 0))
		if rounds.Settle(t.Context(), l.standby) == nil || !l.state.Applying {
			t.Fatalf("without its primary it settles on %+v", l.state)
		}
		l.connect()
		if sent := l.round(mirror.Idle); sent > filledBytes/20 {
			t.Errorf("it took %d bytes", sent)
		}
		l.wantCaughtUp()
	})
}

func TestWhatAPrimaryRemembersStaysSmallAsItsVolumeGrows(t *testing.T) {
	const gibibyte = 1 << 30
	for bytes, want := range map[int64]int64{
		0: 8 << 10, 2 * gibibyte: 8 << 10, 20 * gibibyte: 32 << 10, 100 * gibibyte: 128 << 10, 1 << 50: 1 << 20,
	} {
		if r := mirror.NewRecipe(bytes); r.BlockBytes != want || !r.Valid() || r.Outgrown(2*bytes) {
			t.Errorf("%d bytes get blocks of %d", bytes, r.BlockBytes)
		}
	}
	if !mirror.NewRecipe(0).Outgrown(17 * gibibyte) {
		t.Error("a volume that began empty keeps its small blocks")
	}
}
