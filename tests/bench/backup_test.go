//go:build bench

package bench

import (
	"bufio"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/localpath-csi/localpath-csi/tests/s3test"
	"github.com/localpath-csi/localpath-csi/tests/treetest"
)

var (
	backupRounds = size("BENCH_BACKUPS", 3, 1)
	databaseMiB  = size("BENCH_DATABASE_MIB", 2048, 32)
)

const (
	pageBytes     = 8 << 10
	databaseFiles = 4
	// After this long without a write, the times of a large file can be trusted.
	settleTime = 11 * time.Second
)

func BenchmarkBackupDatabase(b *testing.B) {
	source, pages := scratch(b), databaseMiB<<20/pageBytes/databaseFiles
	inParallel(b, 2, databaseFiles, func(file int) error { return writeTable(source, file, pages) })
	ours, restic := compareWithRestic(b, source, fmt.Sprintf("%d MiB database", databaseMiB))

	random, changed := rand.NewChaCha8([32]byte{databaseFiles}), 0
	for _, page := range rand.New(random).Perm(pages * databaseFiles)[:max(pages*databaseFiles/100, 1)] {
		name := filepath.Join(source, strconv.Itoa(page/pages))
		check(b, treetest.Overwrite(name, newPage(random), int64(page%pages)*pageBytes))
		changed += pageBytes
	}
	time.Sleep(settleTime)
	uploaded := func(k keeper) float64 {
		before := k.storedBytes()
		k.backUp()
		return float64(k.storedBytes()-before) / float64(changed)
	}
	reportUnderBeside("Upload after writes to 1% of its pages", uploaded(ours), 10, "times the change",
		uploaded(restic))
	read := func(k keeper) float64 {
		before := bytesRead(b)
		k.backUp()
		return float64(bytesRead(b)-before) / 1e6
	}
	reportUnderBeside("Read for a backup of it unchanged, with the index", read(ours),
		float64(max(databaseMiB/100, 1)), "MB", read(restic))
}

func BenchmarkBackupSmall(b *testing.B) {
	source := scratch(b)
	fillSmall(b, source)
	compareWithRestic(b, source, fmt.Sprintf("%d small files", smallFiles))
}

// compareWithRestic gives the last round's repositories.
func compareWithRestic(b *testing.B, source, what string) (ours, restic keeper) {
	server := startServer(b)
	backUp := func(k *keeper, newKeeper func(*testing.B, *s3test.Server, string) keeper) func() time.Duration {
		return func() time.Duration {
			*k = newKeeper(b, server, source)
			warm(b, source)
			return timed(func() {
				(*k).backUp()
				settle(b)
			})
		}
	}
	took := takeTurns(b, backupRounds, backUp(&ours, newOurKeeper), backUp(&restic, newResticKeeper))
	reportWithin("First backup, "+what, took[0], "restic", took[1], 1)
	restore := func(k keeper) func() time.Duration {
		return func() time.Duration {
			to := scratch(b) // it stays: ext4 may be slow to make files where some were just deleted
			return timed(func() {
				k.restore(to)
				settle(b)
			})
		}
	}
	took = takeTurns(b, backupRounds, restore(ours), restore(restic))
	reportWithin("Restore, "+what, took[0], "restic", took[1], 1)
	return ours, restic
}

// BenchmarkBackupMemory gives each file content of its own, so that each takes room in the index.
func BenchmarkBackupMemory(b *testing.B) {
	const perFolder = 1000
	server, source, peaks := startServer(b), scratch(b), map[string]float64{}
	write := func(every int, text string) {
		inParallel(b, 4, manyFiles/every, func(i int) error {
			name := filepath.Join(source, strconv.Itoa(i*every/perFolder), strconv.Itoa(i*every))
			return errors.Join(os.MkdirAll(filepath.Dir(name), 0o755),
				os.WriteFile(name, fmt.Append(nil, text, i), 0o644))
		})
	}
	write(1, "first")
	steps := func(b *testing.B, k keeper, measured func(step string, megabytes float64)) {
		measure := func(step string, work func()) {
			b.Logf("%s took %s", step, short(timed(func() { measured(step, peakOfChildren(work)) })))
		}
		measure("first backup", k.backUp)
		write(100, b.Name()+" second")
		measure("second backup", k.backUp)
		write(5, b.Name()+" third")
		measure("backup and prune", k.backUpAndPrune)
		measure("restore", func() { k.restore(scratch(b)) })
	}
	b.Run("restic", func(b *testing.B) {
		steps(b, newResticKeeper(b, server, source), func(step string, peak float64) { peaks[step] = peak })
	})
	b.Run("ours", func(b *testing.B) {
		steps(b, newOurKeeper(b, server, source), func(step string, peak float64) {
			reportUnderBeside(fmt.Sprintf("Peak memory, %s of %d files", step, manyFiles), peak, 150, "MB", peaks[step])
		})
	})
}

// reportUnderBeside is reportUnder with restic's figure, unless that is 0.
func reportUnderBeside(what string, measured, limit float64, unit string, restic float64) {
	if reportUnder(what, measured, limit, unit); restic > 0 {
		r := &report[len(report)-1]
		r.against, r.ratio = fmt.Sprintf("restic %.4g", restic), fmt.Sprintf("%.2fx", measured/restic)
	}
}

// newPage is rows that compress to about half.
func newPage(random *rand.ChaCha8) []byte {
	const rowBytes = 128
	page := []byte(strings.Repeat(fmt.Sprintf("%*s", rowBytes, "the columns that all rows share"), pageBytes/rowBytes))
	for row := 0; row < pageBytes; row += rowBytes {
		_, _ = random.Read(page[row : row+rowBytes/2])
	}
	return page
}

func writeTable(dir string, number, pages int) error {
	file, err := os.Create(filepath.Join(dir, strconv.Itoa(number)))
	if err != nil {
		return err
	}
	to, random := bufio.NewWriterSize(file, 1<<20), rand.NewChaCha8([32]byte{byte(number)})
	for range pages {
		_, _ = to.Write(newPage(random)) // Flush reports it
	}
	return errors.Join(to.Flush(), file.Close())
}

// bytesRead counts files and sockets, of this process and of the children that have ended.
func bytesRead(b *testing.B) int {
	text, err := os.ReadFile("/proc/self/io")
	check(b, err)
	bytes, err := strconv.Atoi(strings.Fields(string(text))[1])
	check(b, err)
	return bytes
}

// peakOfChildren gives the most MB that a worker or restic has had. The usage that wait reports would count what this
// process had when it forked.
func peakOfChildren(work func()) (peak float64) {
	done, watched := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(watched)
		for {
			select {
			case <-done:
				return
			case <-time.After(20 * time.Millisecond):
				peak = max(peak, peakNow())
			}
		}
	}()
	defer func() {
		close(done)
		<-watched
	}()
	work()
	return
}

func peakNow() (peak float64) {
	lists, _ := filepath.Glob("/proc/self/task/*/children")
	for _, list := range lists {
		children, _ := os.ReadFile(list)
		for pid := range strings.FieldsSeq(string(children)) {
			command, _ := os.ReadFile("/proc/" + pid + "/cmdline")
			status, _ := os.ReadFile("/proc/" + pid + "/status")
			name, _, _ := strings.Cut(string(command), "\x00")
			found := peakLine.FindSubmatch(status)
			if found != nil && (name == "localpath-csi-backup" || filepath.Base(name) == "restic") {
				kibibytes, _ := strconv.ParseFloat(string(found[1]), 64)
				peak = max(peak, kibibytes*1024/1e6)
			}
		}
	}
	return peak
}
