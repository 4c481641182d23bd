//go:build bench

package bench

import (
	"encoding/json"
	"fmt"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/localpath-csi/localpath-csi/tests/daemon"
)

var (
	ioRounds    = size("BENCH_IO_ROUNDS", 5, 1)
	ioFileMiB   = size("BENCH_IO_MIB", 512, 16)
	ioMillis    = size("BENCH_IO_MILLISECONDS", 1500, 200)
	largestHard = int64(size("BENCH_HARD_GIB", 100, 1)) << 30
)

// ioJob is one fio run. A job with no target only shows a cost.
type ioJob struct {
	name      string
	hasTarget bool
	args      []string
}

var ioJobs = []ioJob{
	{"Sequential write", true, []string{"--rw=write", "--bs=1M", "--iodepth=8"}},
	{"Sequential read", true, []string{"--rw=read", "--bs=1M", "--iodepth=8"}},
	{"Random write", true, []string{"--rw=randwrite", "--bs=4k", "--iodepth=32"}},
	{"Random read", true, []string{"--rw=randread", "--bs=4k", "--iodepth=32"}},
	{"Random read, one at a time", false, []string{"--rw=randread", "--bs=4k"}},
	{"Write and fsync", false, []string{"--rw=randwrite", "--bs=4k", "--fsync=1"}},
}

// fio gives the time that a job takes for each request.
func fio(b *testing.B, dir string, args ...string) time.Duration {
	output, err := exec.CommandContext(b.Context(), "fio", append([]string{
		"--name=job", "--directory=" + dir, fmt.Sprintf("--size=%dM", ioFileMiB),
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

type ioBackend struct {
	name       string
	parameters map[string]string
	target     float64
}

var (
	dirBackend   = ioBackend{"directory", nil, 0.97}
	quotaBackend = ioBackend{"quota", map[string]string{"sizeLimit": "hard", "backend": "quota"}, 0.97}
	ext4Backend  = ioBackend{"ext4 image", map[string]string{"sizeLimit": "hard", "backend": "image"}, 0.85}
	xfsBackend   = ioBackend{
		"XFS image", map[string]string{"sizeLimit": "hard", "backend": "image", "fstype": "xfs"}, 0.85,
	}
)

func BenchmarkSocketIO(b *testing.B) { compareIO(b, startDriver(b), dirBackend, ext4Backend) }

// BenchmarkSocketQuota needs BENCH_DIR on a filesystem with project quotas.
func BenchmarkSocketQuota(b *testing.B) {
	d := startDriver(b)
	if largestFor(b, d, quotaBackend.parameters) == 0 {
		b.Skipf("%s has no project quotas: use `make bench BENCH=Quota BENCH_VM=1`", benchDir)
	}
	timeHardCreate(b, d, quotaBackend)
	compareIO(b, d, quotaBackend)
}

func compareIO(b *testing.B, d *daemon.Daemon, backends ...ioBackend) {
	dirs := []string{scratch(b)}
	for _, backend := range backends {
		id, target := createSized(b, d, int64(ioFileMiB)<<21, backend.parameters).GetVolumeId(), filepath.Join(d.Dir,
			newName())
		_, err := d.NodePublishVolume(b.Context(),
			&csi.NodePublishVolumeRequest{VolumeId: id, TargetPath: target, VolumeCapability: mountable[0]})
		check(b, err)
		defer func() {
			_, err := d.NodeUnpublishVolume(b.Context(),
				&csi.NodeUnpublishVolumeRequest{VolumeId: id, TargetPath: target})
			check(b, err)
		}()
		dirs = append(dirs, target)
	}
	for _, dir := range dirs {
		fio(b, dir, "--rw=write", "--bs=1M", "--end_fsync=1") // reading blocks that were never written costs nothing
	}
	for _, job := range ioJobs {
		var trials []func() time.Duration
		for _, dir := range dirs {
			trials = append(trials, func() time.Duration {
				return fio(b, dir,
					append([]string{"--time_based", fmt.Sprintf("--runtime=%dms", ioMillis)}, job.args...)...)
			})
		}
		b.Log(job.name)
		took := takeTurns(b, ioRounds, trials...)
		for i, backend := range backends {
			reportSpeed(job, backend, took[i+1], took[0])
		}
	}
}

func reportSpeed(job ioJob, backend ioBackend, measured, host time.Duration) {
	r, slowness := comparison(job.name+", "+backend.name, measured, "host", host)
	r.ratio = fmt.Sprintf("%.2fx the speed", 1/slowness)
	if job.hasTarget {
		r.target, r.result = fmt.Sprintf(">= %gx", backend.target), verdict(1/slowness >= backend.target)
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
