//go:build bench

package bench

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/backend/builtin"
	"github.com/localpath-csi/localpath-csi/pkg/config"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

var (
	roundRepeats = size("BENCH_ROUND_REPEATS", 3, 1)
	roundFiles   = size("BENCH_ROUND_FILES", 200_000, 2000)
	roundMiB     = size("BENCH_ROUND_MIB", 20<<10, 64)
)

// BenchmarkRoundFiles changes 100 of many small files.
func BenchmarkRoundFiles(b *testing.B) {
	const perFolder, changed, bytes = 100, 100, 1024
	name := func(dir string, i int) string {
		return filepath.Join(dir, strconv.Itoa(i/perFolder), strconv.Itoa(i))
	}
	p := startPair(b, int64(roundFiles)*smallFileBytes, func(dir string) {
		inParallel(b, 4, roundFiles, func(i int) error { return writeNoise(name(dir, i), bytes) })
	})
	p.measure(fmt.Sprintf("%d files", roundFiles), changed*bytes, smallFileRest, func() {
		for i := range changed {
			overwrite(b, name(p.source.HostPath(), i*roundFiles/changed), bytes, 0)
		}
	})
}

// BenchmarkRoundLarge writes to 128 scattered pages in each of two files of 1 GiB, as a database would.
func BenchmarkRoundLarge(b *testing.B) {
	const changedFiles, changedPages, page = 2, 128, 8 << 10
	files := max(roundMiB>>10, changedFiles)
	fileBytes := int64(roundMiB) << 20 / int64(files)
	p := startPair(b, int64(roundMiB)<<20, func(dir string) {
		inParallel(b, 2, files, func(i int) error { return writeNoise(filepath.Join(dir, strconv.Itoa(i)), fileBytes) })
	})
	var offsets []int64
	for i := range int64(changedPages) {
		offsets = append(offsets, fileBytes/page*i/changedPages*page)
	}
	p.measure(fmt.Sprintf("%d MiB", roundMiB), changedFiles*changedPages*page, largeFileRest, func() {
		for i := range changedFiles {
			overwrite(b, filepath.Join(p.source.HostPath(), strconv.Itoa(i)), page, offsets...)
		}
	})
}

func overwrite(b *testing.B, name string, bytes int, offsets ...int64) {
	file, err := os.OpenFile(name, os.O_WRONLY, 0)
	check(b, err)
	defer file.Close()
	noise := make([]byte, bytes)
	for _, offset := range offsets {
		_, _ = rand.Read(noise) // never fails
		_, err := file.WriteAt(noise, offset)
		check(b, err)
	}
}

// pair is a mounted volume and its standby, in two engines of this process that talk through memory.
type pair struct {
	b               *testing.B
	primary         *engine.Engine
	source, standby engine.Volume
	sender          engine.RoundSender
	disconnect      func()
}

func openEngine(b *testing.B, node, dir string) *engine.Engine {
	disks, err := config.Everywhere([]string{filepath.Join(dir, "disk")})
	check(b, err)
	e, err := engine.Open(engine.Options{
		Node: node, Backends: builtin.All(), Config: disks, StateDir: filepath.Join(dir, "state"),
		Command: func(args ...string) string { return fmt.Sprint(args) },
	})
	check(b, err)
	return e
}

func startPair(b *testing.B, bytes int64, fill func(dir string)) *pair {
	dir := scratch(b)
	var disk unix.Statfs_t
	check(b, unix.Statfs(dir, &disk))
	if free, needed := int64(disk.Bavail)*disk.Bsize, 2*bytes+bytes/5; free < needed {
		b.Fatalf("%s has %s free, and this needs %s: set BENCH_DIR, or a smaller BENCH_ROUND_MIB or BENCH_ROUND_FILES",
			benchDir, shortBytes(free), shortBytes(needed))
	}
	class, err := volume.ParseClass(nil)
	check(b, err)
	p, maker := &pair{b: b}, openEngine(b, "node1", dir)
	p.source, err = maker.Create(b.Context(),
		engine.Request{Name: newName(), Size: engine.SizeRange{Required: bytes}, Class: class})
	maker.Close() // or it would go by the usage that it has measured of the empty volume
	check(b, err)
	fill(p.source.HostPath())
	settle(b)

	p.primary = openEngine(b, "node1", dir)
	b.Cleanup(p.primary.Close)
	target := filepath.Join(dir, "target")
	check(b, p.primary.Publish(engine.PublishRequest{ID: p.source.ID, Target: target}))
	b.Cleanup(func() { check(b, p.primary.Unpublish(p.source.ID, target)) })
	other := openEngine(b, "node2", scratch(b))
	b.Cleanup(other.Close)
	p.standby, err = other.CreateStandby(b.Context(), p.source.Volume, bytes)
	check(b, err)

	near, far := net.Pipe()
	var receiving sync.WaitGroup
	receiving.Go(func() {
		// The sender is told of any failure.
		_ = other.ReceiveRounds(b.Context(), []volume.ID{p.standby.ID}, "token", far, func() {})
		_ = far.Close()
	})
	p.disconnect = func() {
		_ = near.Close()
		receiving.Wait()
	}
	b.Cleanup(p.disconnect)
	p.sender, err = p.primary.SendRounds([]*volume.Volume{p.source.Volume}, near)
	check(b, err)
	return p
}

// roundCosts are samples. What is read is that of both engines.
type roundCosts struct {
	took, paused []time.Duration
	sent, read   []int64
}

func (p *pair) round(costs *roundCosts) {
	before, start := bytesRead(p.b), time.Now()
	round, err := p.sender.Round(p.b.Context())
	check(p.b, err)
	costs.took, costs.paused = append(costs.took, time.Since(start)), append(costs.paused, round.Paused)
	costs.sent, costs.read = append(costs.sent, round.SentBytes), append(costs.read, int64(bytesRead(p.b)-before))
}

// A round distrusts the times of a file that has only just changed, so the next one reads it again. These outlast that.
const smallFileRest, largeFileRest = 2 * time.Second, 11 * time.Second

func (p *pair) measure(of string, changedBytes int64, rest time.Duration, write func()) {
	change := func(rest time.Duration) {
		write()
		settle(p.b)
		time.Sleep(rest)
	}
	var first, idle, changed roundCosts
	time.Sleep(rest)
	p.round(&first)
	p.round(&first)
	p.b.Logf("the first copy took %s, and the next round %s", short(first.took[0]), short(first.took[1]))
	p.b.Log("nothing writes during a round, so none should need a pause")
	var walks []time.Duration
	for range roundRepeats {
		walks = append(walks, timed(p.statWalk))
		p.round(&idle)
		change(rest)
		p.round(&changed)
	}
	p.reportHeap(of)

	idly, after := "Idle round, "+of, fmt.Sprintf("Round after writes of %s, %s", shortBytes(changedBytes), of)
	for i, costs := range []roundCosts{idle, changed} {
		what := []string{idly, after}[i]
		reportBeside(what, median(costs.took), "stat walk", median(walks))
		reportAlone(what+": pause", short(median(costs.paused)))
	}
	reportBytes(idly+": sent", median(idle.sent), "the volume", p.source.Size)
	reportBytes(idly+": read", median(idle.read), "the volume", p.source.Size)
	reportBytes(after+": sent", median(changed.sent), "changed", changedBytes)
	reportBytes(after+": read", median(changed.read), "changed", changedBytes)

	if _, err := exec.LookPath("rsync"); err != nil {
		p.b.Log("no rsync to compare with: run 'tests/lab/setup rsync'")
		return
	}
	var rsyncIdle, rsyncChanged roundCosts
	p.rsync(&first)
	for range roundRepeats {
		p.rsync(&rsyncIdle)
		change(smallFileRest) // rsync compares whole seconds
		p.rsync(&rsyncChanged)
	}
	reportBeside(idly, median(idle.took), "rsync", median(rsyncIdle.took))
	reportBeside(after, median(changed.took), "rsync", median(rsyncChanged.took))
	reportBytes(idly+": sent", median(idle.sent), "rsync", median(rsyncIdle.sent))
	reportBytes(after+": sent", median(changed.sent), "rsync", median(rsyncChanged.sent))
}

func (p *pair) statWalk() {
	check(p.b, filepath.WalkDir(p.source.HostPath(), func(_ string, entry fs.DirEntry, err error) error {
		if err == nil {
			_, err = entry.Info()
		}
		return err
	}))
}

// reportHeap ends the rounds, and weighs what the primary frees when it forgets the standby.
func (p *pair) reportHeap(of string) {
	heap := func() int64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.GC() // empties the pools
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc)
	}
	p.disconnect()
	p.sender = nil
	kept := heap()
	p.primary.ForgetRounds(p.source.ID)
	reportBytes("Heap that the primary keeps, "+of, kept-heap(), "the volume", p.source.Size)
}

var rsyncTotals = regexp.MustCompile(`sent (\d+) bytes +received (\d+) bytes`)

// rsync takes over the standby's files once the rounds have ended, which saves the room of a third copy. It sends
// differences, as it would between nodes, and both directions count.
func (p *pair) rsync(costs *roundCosts) {
	start := time.Now()
	out, err := exec.CommandContext(p.b.Context(), "rsync", "-aHAX", "--delete", "--inplace", "--no-whole-file",
		"--stats", "--no-human-readable", p.source.HostPath()+"/", p.standby.HostPath()).CombinedOutput()
	settle(p.b)
	costs.took = append(costs.took, time.Since(start))
	totals := rsyncTotals.FindStringSubmatch(string(out))
	if err != nil || totals == nil {
		p.b.Fatalf("rsync: %v: %s", err, out)
	}
	sent, sentErr := strconv.ParseInt(totals[1], 10, 64)
	received, receivedErr := strconv.ParseInt(totals[2], 10, 64)
	check(p.b, errors.Join(sentErr, receivedErr))
	costs.sent = append(costs.sent, sent+received)
}

func shortBytes(bytes int64) string {
	value, units := float64(bytes), []string{"B", "kB", "MB", "GB", "TB"}
	for value >= 999.5 && len(units) > 1 {
		value, units = value/1000, units[1:]
	}
	return fmt.Sprintf("%.3g %s", value, units[0])
}

func reportAlone(what, measured string) {
	report = append(report, row{what, measured, "-", "-", "-", "-"})
}

func reportBytes(what string, measured int64, other string, its int64) {
	report = append(report, row{
		what, shortBytes(measured), other + " " + shortBytes(its),
		fmt.Sprintf("%.3gx", float64(measured)/float64(its)), "-", "-",
	})
}
