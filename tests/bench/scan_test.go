//go:build bench

package bench

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"
)

var scanTime = time.Duration(size("BENCH_SCAN_SECONDS", 60, 2)) * time.Second

func BenchmarkSocketScan(b *testing.B) {
	d := startDriver(b)
	volume, err := createVolume(b, d, newName())
	check(b, err)
	check(b, d.Stop())
	fill(b, volume.GetVolumeContext()["path"], manyFiles)
	settle(b)
	d.Restart()
	before := cpuTime(b, d.Pid())
	time.Sleep(scanTime)
	share := 100 * float64(cpuTime(b, d.Pid())-before) / float64(scanTime)
	reportUnder(fmt.Sprintf("CPU while scanning %d files", manyFiles), share, 2, "% of a core")
}

func cpuTime(b *testing.B, pid int) (total time.Duration) {
	const tick = 10 * time.Millisecond
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	check(b, err)
	_, afterName, _ := strings.Cut(string(stat), ") ")
	for _, field := range strings.Fields(afterName)[11:13] { // utime and stime
		ticks, err := strconv.Atoi(field)
		check(b, err)
		total += time.Duration(ticks) * tick
	}
	return total
}
