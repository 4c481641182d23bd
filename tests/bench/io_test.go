//go:build bench

package bench

import (
	"encoding/json"
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/localpath-csi/localpath-csi/tests/daemon"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

var (
	ioRounds    = size("BENCH_IO_ROUNDS", 5, 1)
	ioFileMiB   = size("BENCH_IO_MIB", 512, 16)
	ioMillis    = size("BENCH_IO_MILLISECONDS", 1500, 200)
	largestHard = int64(size("BENCH_HARD_GIB", 100, 1)) << 30
)

// ioGoal is what a job's speed counts as.
type ioGoal int

const (
	costOnly ioGoal = iota // which has no target
	throughput
	fsyncRate
)

// ioJob is one fio run.
type ioJob struct {
	name string
	goal ioGoal
	args []string
}

var ioJobs = []ioJob{
	{"Sequential write", throughput, []string{"--rw=write", "--bs=1M", "--iodepth=8"}},
	{"Sequential read", throughput, []string{"--rw=read", "--bs=1M", "--iodepth=8"}},
	{"Random write", throughput, []string{"--rw=randwrite", "--bs=4k", "--iodepth=32"}},
	{"Random read", throughput, []string{"--rw=randread", "--bs=4k", "--iodepth=32"}},
	{"Random read, one at a time", costOnly, []string{"--rw=randread", "--bs=4k"}},
	{"Write and fsync", fsyncRate, []string{"--rw=randwrite", "--bs=4k", "--fsync=1"}},
}

// fio gives the time that a job takes for each request.
func fio(b *testing.B, file string, args ...string) time.Duration {
	output, err := exec.CommandContext(b.Context(), "fio", append([]string{
		"--name=job", "--filename=" + strings.ReplaceAll(file, ":", `\:`), fmt.Sprintf("--size=%dM", ioFileMiB),
		"--ioengine=libaio", "--direct=1", "--output-format=json",
	}, args...)...).Output()
	check(b, err)
	var result struct {
		Jobs []struct{ Read, Write struct{ IOPS float64 } }
	}
	check(b, json.Unmarshal(output, &result))
	return time.Duration(float64(time.Second) / (result.Jobs[0].Read.IOPS + result.Jobs[0].Write.IOPS))
}

func createSized(b *testing.B, d *daemon.Daemon, bytes int64, parameters map[string]string) *csi.Volume {
	response, err := d.CreateVolume(b.Context(), &csi.CreateVolumeRequest{
		Name: newName(), CapacityRange: &csi.CapacityRange{RequiredBytes: bytes}, VolumeCapabilities: mountable,
		Parameters: parameters,
	})
	check(b, err)
	return response.GetVolume()
}

func largestFor(b *testing.B, d *daemon.Daemon, parameters map[string]string) int64 {
	response, err := d.GetCapacity(b.Context(), &csi.GetCapacityRequest{Parameters: parameters})
	check(b, err)
	return response.GetMaximumVolumeSize().GetValue()
}

// ioTargets are the least speeds, as multiples of the host's.
type ioTargets map[ioGoal]float64

type ioBackend struct {
	name       string
	parameters map[string]string
	targets    ioTargets
}

var (
	nativeSpeed = ioTargets{throughput: 0.97}
	imageSpeed  = ioTargets{throughput: 0.9, fsyncRate: 0.8}

	dirBackend   = ioBackend{"directory", nil, nativeSpeed}
	quotaBackend = ioBackend{"quota", map[string]string{"sizeLimit": "hard", "backend": "quota"}, nativeSpeed}
	ext4Backend  = ioBackend{"ext4 image", map[string]string{"sizeLimit": "hard", "backend": "image"}, imageSpeed}
	xfsBackend   = ioBackend{
		"XFS image", map[string]string{"sizeLimit": "hard", "backend": "image", "fstype": "xfs"}, imageSpeed,
	}
)

// ioPlace is a file or a device for fio.
type ioPlace struct {
	name, file string
	targets    ioTargets
}

func inVolume(b *testing.B, d *daemon.Daemon, backend ioBackend) ioPlace {
	target := publish(b, d, createSized(b, d, int64(ioFileMiB)<<21, backend.parameters))
	return ioPlace{backend.name, filepath.Join(target, "file"), backend.targets}
}

// stockLoop is the kernel's share of an image's cost: a loop device that only the system's own tools have set up.
func stockLoop(b *testing.B) (device string) {
	image := filepath.Join(scratch(b), "image")
	testenv.Run(b, "fallocate", "--length", fmt.Sprintf("%dM", 2*ioFileMiB), image)
	device = strings.TrimSpace(testenv.Run(b, "losetup", "--find", "--show", "--direct-io=on", image))
	b.Cleanup(func() { testenv.Run(b, "losetup", "--detach", device) })
	return device
}

func stockExt4(b *testing.B) (file string) {
	device, target := stockLoop(b), scratch(b)
	// Else it would punch holes in the image, and go on clearing its tables while others are timed.
	testenv.Run(b, "mkfs.ext4", "-q", "-E", "nodiscard,lazy_itable_init=0", device)
	testenv.Run(b, "mount", device, target)
	b.Cleanup(func() { testenv.Run(b, "umount", target) })
	return filepath.Join(target, "file")
}

func BenchmarkSocketIO(b *testing.B) {
	d := startDriver(b)
	compareIO(b, inVolume(b, d, dirBackend), inVolume(b, d, ext4Backend),
		ioPlace{name: "stock ext4 on a loop device", file: stockExt4(b)},
		ioPlace{name: "bare loop device", file: stockLoop(b)})
}

// BenchmarkSocketQuota needs BENCH_DIR on a filesystem with project quotas.
func BenchmarkSocketQuota(b *testing.B) {
	d := startDriver(b)
	if largestFor(b, d, quotaBackend.parameters) == 0 {
		b.Skipf("%s has no project quotas: use `make bench BENCH=Quota BENCH_VM=1`", benchDir)
	}
	timeHardCreate(b, d, quotaBackend)
	compareIO(b, inVolume(b, d, quotaBackend))
}

func compareIO(b *testing.B, places ...ioPlace) {
	all := append([]ioPlace{{file: filepath.Join(scratch(b), "file")}}, places...)
	for _, place := range all {
		// Reading blocks that were never written costs nothing.
		fio(b, place.file, "--rw=write", "--bs=1M", "--end_fsync=1")
	}
	for _, job := range ioJobs {
		var trials []func() time.Duration
		for _, place := range all {
			trials = append(trials, func() time.Duration {
				return fio(b, place.file,
					append([]string{"--time_based", fmt.Sprintf("--runtime=%dms", ioMillis)}, job.args...)...)
			})
		}
		b.Log(job.name)
		took := takeTurns(b, ioRounds, trials...)
		for i, place := range places {
			reportSpeed(job, place, took[i+1], took[0])
		}
	}
}

func reportSpeed(job ioJob, place ioPlace, measured, host time.Duration) {
	r, slowness := comparison(job.name+", "+place.name, measured, "host", host)
	r.ratio = fmt.Sprintf("%.2fx the speed", 1/slowness)
	if target, has := place.targets[job.goal]; has {
		r.target, r.result = fmt.Sprintf(">= %gx", target), verdict(1/slowness >= target)
	}
	report = append(report, r)
}

func BenchmarkSocketHardCreate(b *testing.B) {
	d := startDriver(b)
	timeHardCreate(b, d, ext4Backend)
	timeHardCreate(b, d, xfsBackend)
}

func timeHardCreate(b *testing.B, d *daemon.Daemon, backend ioBackend) {
	bytes := min(largestHard, largestFor(b, d, backend.parameters)/20*19>>30<<30)
	took := takeTurns(b, deleteRounds, func() time.Duration {
		var made *csi.Volume
		settle(b)
		took := timed(func() { made = createSized(b, d, bytes, backend.parameters) })
		_, err := d.DeleteVolume(b.Context(), &csi.DeleteVolumeRequest{VolumeId: made.GetVolumeId()})
		check(b, err)
		awaitEmpty(b, filepath.Join(d.Disks[0], ".localpath", "trash"))
		return took
	})
	reportUnder(fmt.Sprintf("Create %d GiB, %s", bytes>>30, backend.name), took[0].Seconds(), 0.5, "s")
}
