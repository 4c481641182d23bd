//go:build bench

package bench

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/localpath-csi/localpath-csi/tests/daemon"
)

func startDriver(b *testing.B) *daemon.Daemon {
	return daemon.Start(b, daemon.Options{Dir: scratch(b)})
}

func costOnEmptyDisk(b *testing.B, callers int) time.Duration {
	d := startDriver(b)
	cost := costOfCreate(b, callers, creator(b, d))
	check(b, d.Stop())
	return cost
}

func BenchmarkSocketCrowded(b *testing.B) {
	for _, callers := range []int{1, manyCallers} {
		crowded := startDriver(b)
		create := creator(b, crowded)
		createMany(b, manyCallers, manyVolumes, create)
		costs := takeTurns(b, socketRounds,
			func() time.Duration { return costOfCreate(b, callers, create) },
			func() time.Duration { return costOnEmptyDisk(b, callers) })
		reportWithin(fmt.Sprintf("Create beside %d volumes, %d at a time", manyVolumes, callers), costs[0],
			"empty disk", costs[1], 1.2)
		check(b, crowded.Stop())
	}
}

func BenchmarkSocketStartup(b *testing.B) {
	d := startDriver(b)
	createMany(b, manyCallers, manyVolumes-1, creator(b, d))
	last, err := createVolume(b, d, newName())
	check(b, err)
	took := takeTurns(b, socketRounds, func() time.Duration { return timeStart(b, d, last.GetVolumeId()) })
	reportUnder(fmt.Sprintf("Start-up, %d volumes", manyVolumes), took[0].Seconds(), 1, "s")
}

// timeStart restarts the driver, and times that until it answers for a volume.
func timeStart(b *testing.B, d *daemon.Daemon, id string) time.Duration {
	check(b, d.Stop())
	settle(b)
	return timed(func() {
		check(b, d.TryStart())
		_, err := d.ValidateVolumeCapabilities(b.Context(),
			&csi.ValidateVolumeCapabilitiesRequest{VolumeId: id, VolumeCapabilities: mountable})
		check(b, err)
	})
}

func BenchmarkSocketDelete(b *testing.B) {
	d := startDriver(b)
	deleteWith := func(files int) time.Duration {
		volume, err := createVolume(b, d, newName())
		check(b, err)
		path := volume.GetVolumeContext()["path"]
		fill(b, path, files)
		settle(b)
		// Filling leaves the driver idle for long and its pages cold. Both trials start from a warm one.
		createMany(b, 1, 4, creator(b, d))
		took := timed(func() {
			_, err = d.DeleteVolume(b.Context(), &csi.DeleteVolumeRequest{VolumeId: volume.GetVolumeId()})
		})
		check(b, err)
		awaitEmpty(b, filepath.Join(filepath.Dir(path), ".localpath", "trash"))
		return took
	}
	took := takeTurns(b, deleteRounds,
		func() time.Duration { return deleteWith(manyFiles) },
		func() time.Duration { return deleteWith(0) })
	reportWithin(fmt.Sprintf("Delete, %d files", manyFiles), took[0], "no files", took[1], 2)
}

func fill(b *testing.B, volume string, files int) {
	const perFolder = 1000
	if !filepath.IsAbs(volume) {
		b.Fatalf("the driver gave %q as the volume's path", volume)
	}
	inParallel(b, 4, (files+perFolder-1)/perFolder, func(i int) error {
		folder := filepath.Join(volume, strconv.Itoa(i))
		err := os.Mkdir(folder, 0o755)
		for file := 0; file < min(perFolder, files-i*perFolder) && err == nil; file++ {
			err = os.WriteFile(filepath.Join(folder, strconv.Itoa(file)), nil, 0o644)
		}
		return err
	})
}

func awaitEmpty(b *testing.B, dir string) {
	for start := time.Now(); time.Since(start) < patience; time.Sleep(time.Millisecond + time.Since(start)/100) {
		entries, err := os.ReadDir(dir)
		check(b, err)
		if len(entries) == 0 {
			return
		}
	}
	b.Fatalf("%s is not empty after %s", dir, patience)
}

func BenchmarkSocketMemory(b *testing.B) {
	d := startDriver(b)
	createMany(b, manyCallers, idleVolumes, creator(b, d))
	time.Sleep(idleTime)
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", d.Pid()))
	check(b, err)
	reportMemory(b, "standalone", string(status))
}
