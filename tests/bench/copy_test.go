//go:build bench

package bench

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/localpath-csi/localpath-csi/tests/daemon"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

var (
	copyRounds = size("BENCH_COPIES", 5, 1)
	smallFiles = size("BENCH_SMALL_FILES", 100_000, 2000)
	largeMiB   = size("BENCH_LARGE_MIB", 2048, 32)
	imageMiB   = size("BENCH_IMAGE_MIB", 10<<10, 128)
)

// copySpeedUp is how much faster than its peer a copy must be, on one node or between two.
const copySpeedUp = 1.2

func BenchmarkSocketCopySmall(b *testing.B) {
	d := startDriver(b)
	volume := createSized(b, d, int64(2*smallFiles*smallFileBytes), nil)
	fillSmall(b, pathOf(b, volume))
	// The copies stay: an ext4 without a journal is slow to make files where some were just deleted.
	compareWithCp(b, d, volume, fmt.Sprintf("Copy, %d small files", smallFiles), true)
}

func BenchmarkSocketCopyLarge(b *testing.B) {
	d := startDriver(b)
	volume := createSized(b, d, int64(largeMiB)<<21, nil)
	fillLarge(b, pathOf(b, volume), int64(largeMiB)<<20)
	compareWithCp(b, d, volume, fmt.Sprintf("Copy, %d MiB in large files", largeMiB), false)
}

// compareWithCp times snapshots of an idle volume against cp -a and a sync. That sync by itself is the floor: it is
// what the kernel and the disk need to write a copy that is already in memory.
func compareWithCp(b *testing.B, d *daemon.Daemon, volume *csi.Volume, what string, keepCopies bool) {
	var syncs []time.Duration
	took := takeTurns(b, copyRounds, func() time.Duration {
		warm(b, pathOf(b, volume))
		id, took := takeSnapshot(b, d, volume)
		if !keepCopies {
			deleteSnapshot(b, d, id)
		}
		return took
	}, func() time.Duration {
		to := filepath.Join(scratch(b), "copy")
		warm(b, pathOf(b, volume))
		copying := timed(func() { testenv.Run(b, "cp", "-a", pathOf(b, volume), to) })
		syncing := timed(func() { settle(b) })
		if !keepCopies {
			check(b, os.RemoveAll(to))
		}
		syncs = append(syncs, syncing)
		return copying + syncing
	})
	slices.Sort(syncs)
	reportFaster(what, took[0], "cp -a and a sync", took[1], copySpeedUp)
	reportBeside(what, took[0], "that sync alone", (syncs[(copyRounds-1)/2]+syncs[copyRounds/2])/2)
}

// warm leaves a tree in the page cache and its disk synced. A virtual machine may give idle pages back to its host.
func warm(b *testing.B, root string) {
	var files []string
	check(b, filepath.WalkDir(root, func(name string, entry os.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			files = append(files, name)
		}
		return err
	}))
	inParallel(b, manyCallers, len(files), func(i int) error {
		file, err := os.Open(files[i])
		if err != nil {
			return err
		}
		_, err = io.Copy(io.Discard, file)
		return errors.Join(err, file.Close())
	})
	settle(b)
}

// BenchmarkSocketCopyReflink snapshots a mounted image that is four fifths full, on an XFS of its own.
func BenchmarkSocketCopyReflink(b *testing.B) {
	bytes := int64(imageMiB) << 20
	b.Setenv("TMPDIR", scratch(b))
	disk := testenv.NewFilesystem(b, "xfs", 3*bytes+4<<30)
	d := daemon.Start(b, daemon.Options{Dir: scratch(b), Disks: []string{filepath.Join(disk.Path, "disk")}})
	volume := createSized(b, d, bytes, ext4Backend.parameters)
	target := publish(b, d, volume)
	fillLarge(b, target, bytes/5*4)
	took := takeTurns(b, copyRounds, func() time.Duration {
		testenv.Run(b, "sync", "--file-system", target, disk.Path, benchDir)
		id, took := takeSnapshot(b, d, volume)
		deleteSnapshot(b, d, id)
		return took
	})
	reportUnder(fmt.Sprintf("Snapshot of a %d MiB image, with reflinks", imageMiB), took[0].Seconds(), 0.5, "s")
}

var peakLine = regexp.MustCompile(`VmHWM:\s*(\d+) kB`)

// BenchmarkSocketCopyMemory mounts the volume, so that the driver has to remember each file for a further pass.
func BenchmarkSocketCopyMemory(b *testing.B) {
	d := startDriver(b)
	volume := createSized(b, d, 1<<30, nil)
	fill(b, publish(b, d, volume), manyFiles)
	settle(b)
	_, took := takeSnapshot(b, d, volume)
	b.Logf("the snapshot took %s", short(took))
	process, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", d.Pid()))
	check(b, err)
	reportPeak(b, "copying", string(process))
}

// reportPeak takes the text of the driver's /proc/PID/status.
func reportPeak(b *testing.B, doing, process string) {
	peak := peakLine.FindStringSubmatch(process)
	if peak == nil {
		b.Fatalf("no VmHWM in the driver's status:\n%s", process)
	}
	kibibytes, err := strconv.ParseFloat(peak[1], 64)
	check(b, err)
	reportUnder(fmt.Sprintf("Peak memory, %s %d files", doing, manyFiles), kibibytes*1024/1e6, 150, "MB")
}

// takeSnapshot asks again, as the sidecar does, while the driver answers that the copy goes on.
func takeSnapshot(b *testing.B, d *daemon.Daemon, volume *csi.Volume) (id string, took time.Duration) {
	request := &csi.CreateSnapshotRequest{Name: "snapshot-" + newName()[4:], SourceVolumeId: volume.GetVolumeId()}
	for start := time.Now(); ; time.Sleep(time.Millisecond) {
		response, err := d.CreateSnapshot(b.Context(), request)
		if took = time.Since(start); status.Code(err) == codes.Aborted && took < patience {
			continue
		}
		check(b, err)
		if !response.GetSnapshot().GetReadyToUse() {
			b.Fatalf("the snapshot is not ready: %v", response)
		}
		return response.GetSnapshot().GetSnapshotId(), took
	}
}

func deleteSnapshot(b *testing.B, d *daemon.Daemon, id string) {
	_, err := d.DeleteSnapshot(b.Context(), &csi.DeleteSnapshotRequest{SnapshotId: id})
	check(b, err)
	awaitEmpty(b, filepath.Join(d.Disks[0], ".localpath", "trash"))
}

// publish mounts a volume until the benchmark ends.
func publish(b *testing.B, d *daemon.Daemon, volume *csi.Volume) (target string) {
	id, target := volume.GetVolumeId(), filepath.Join(d.Dir, newName())
	_, err := d.NodePublishVolume(b.Context(),
		&csi.NodePublishVolumeRequest{VolumeId: id, TargetPath: target, VolumeCapability: mountable[0]})
	check(b, err)
	b.Cleanup(func() {
		_, err := d.NodeUnpublishVolume(context.Background(),
			&csi.NodeUnpublishVolumeRequest{VolumeId: id, TargetPath: target})
		check(b, err)
	})
	return target
}

func pathOf(b *testing.B, volume *csi.Volume) string {
	path := volume.GetVolumeContext()["path"]
	if !filepath.IsAbs(path) {
		b.Fatalf("the driver gave %q as the volume's path", path)
	}
	return path
}

const smallFileBytes = 4096

func fillSmall(b *testing.B, dir string) {
	const perFolder = 100
	inParallel(b, 4, smallFiles, func(i int) error {
		return writeNoise(filepath.Join(dir, strconv.Itoa(i/perFolder), strconv.Itoa(i)), 1+int64(i)*997%smallFileBytes)
	})
}

func fillLarge(b *testing.B, dir string, bytes int64) {
	const files = 8
	inParallel(b, 2, files, func(i int) error { return writeNoise(filepath.Join(dir, strconv.Itoa(i)), bytes/files) })
}

// writeNoise makes a file, and its folder, of bytes that no copy can skip or compress.
func writeNoise(name string, bytes int64) error {
	if err := os.MkdirAll(filepath.Dir(name), 0o755); err != nil {
		return err
	}
	file, err := os.Create(name)
	if err != nil {
		return err
	}
	_, err = io.CopyN(file, rand.NewChaCha8(sha256.Sum256([]byte(name))), bytes)
	return errors.Join(err, file.Close())
}
