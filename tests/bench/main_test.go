//go:build bench

// Package bench measures the driver against its floors and its peer; docs/performance.md has the method.
// Each benchmark runs once and repeats its own measurements, so that the compared runs can take turns.
package bench

import (
	"fmt"
	"log"
	"os"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/localpath-csi/localpath-csi/tests/daemon"
)

// patience only ends a run that is stuck.
const patience = 30 * time.Minute

var quick = os.Getenv("QUICK") != ""

// The sizes that the targets are set for, and those of a quick run.
var (
	socketRounds   = size("BENCH_ROUNDS", 15, 3)
	createsInRound = size("BENCH_CREATES", 320, 32)
	manyVolumes    = size("BENCH_VOLUMES", 10_000, 200)
	idleVolumes    = size("BENCH_IDLE_VOLUMES", 1000, 50)
	idleTime       = time.Duration(size("BENCH_IDLE_SECONDS", 30, 1)) * time.Second
	manyFiles      = size("BENCH_FILES", 1_000_000, 2000)
	deleteRounds   = size("BENCH_DELETES", 5, 3)
	podRounds      = size("BENCH_PODS", 15, 2)
	burstClaims    = size("BENCH_CLAIMS", 100, 4)
	restTime       = time.Duration(size("BENCH_REST_SECONDS", 15, 1)) * time.Second
)

func size(variable string, full, small int) int {
	text := os.Getenv(variable)
	if text == "" {
		if quick {
			return small
		}
		return full
	}
	n, err := strconv.Atoi(text)
	if err != nil || n < 1 {
		fmt.Fprintf(os.Stderr, "%s is %q: set it to a whole number above 0\n", variable, text)
		os.Exit(2)
	}
	return n
}

func TestMain(m *testing.M) {
	if len(os.Args) > 1 && os.Args[1] == "node" { // started in the driver's place
		if err := serveBareDisk(os.Args[2:]); err != nil {
			log.Fatal(err)
		}
		return
	}
	daemon.Main(m)
	printReport(os.Stdout)
}

// takeTurns runs each trial once a round and returns each one's median. The order rotates, so that
// neither a drift in the machine's speed nor what one trial leaves behind falls on one of them alone.
func takeTurns(b *testing.B, rounds int, trials ...func() time.Duration) []time.Duration {
	return medians(b, sampleTurns(rounds, trials...))
}

// sampleTurns is takeTurns that gives all of each trial's times.
func sampleTurns(rounds int, trials ...func() time.Duration) [][]time.Duration {
	samples := make([][]time.Duration, len(trials))
	for round := range rounds {
		for turn := range trials {
			i := (round + turn) % len(trials)
			samples[i] = append(samples[i], trials[i]())
		}
	}
	return samples
}

func medians(b *testing.B, samples [][]time.Duration) []time.Duration {
	middle := make([]time.Duration, len(samples))
	for i, s := range samples {
		slices.Sort(s)
		n := len(s)
		middle[i] = (s[(n-1)/2] + s[n/2]) / 2
		b.Logf("trial %d: median %s of %d, from %s to %s", i+1, short(middle[i]), n, short(s[0]), short(s[n-1]))
	}
	return middle
}

func timed(work func()) time.Duration {
	start := time.Now()
	work()
	return time.Since(start)
}

func check(b *testing.B, err error) {
	b.Helper()
	if err != nil {
		b.Fatal(err)
	}
}
