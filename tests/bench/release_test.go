//go:build bench

package bench

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/localpath-csi/localpath-csi/tests/daemon"
)

// step makes a few calls, and gives the time for each.
type step func() time.Duration

// pairedCost is what one call cost in one round, today and in the last release.
type pairedCost [2]time.Duration

func (c pairedCost) ratio() float64 { return float64(c[0]) / float64(c[1]) }

func BenchmarkSocketRelease(b *testing.B) {
	release := os.Getenv("BENCH_RELEASE")
	if release == "" {
		b.Skip("it needs the last release's driver: run 'make bench BENCH=SocketRelease'")
	}
	compare := func(what string, callsInStep int, prepare func(*daemon.Daemon) step) {
		costs := make([]pairedCost, socketRounds)
		for round := range costs {
			costs[round] = pairedRound(b, release, round, max(createsInRound/callsInStep, 1), prepare)
		}
		slices.SortFunc(costs, func(x, y pairedCost) int { return cmp.Compare(x.ratio(), y.ratio()) })
		b.Logf("%s: ratios from %.2f to %.2f", what, costs[0].ratio(), costs[len(costs)-1].ratio())
		median := costs[len(costs)/2]
		reportWithin(what, median[0], "last release", median[1], 1.05)
	}
	for _, callers := range []int{1, manyCallers} {
		calls := 4 * callers
		compare(fmt.Sprintf("Create, %d at a time", callers), calls, func(d *daemon.Daemon) step {
			return func() time.Duration {
				return timed(func() { createMany(b, callers, calls, creator(b, d)) }) / time.Duration(calls)
			}
		})
	}
	compare("Mount", 1, func(d *daemon.Daemon) step { return mounting(b, d) })
	compareIdleMemory(b, release)
}

// compareIdleMemory takes the median of five processes each. Every one runs from a fresh copy, since how much of a
// binary is resident depends on how it came into the page cache.
func compareIdleMemory(b *testing.B, release string) {
	var drivers [2][5]*daemon.Daemon
	for i, program := range []string{os.Getenv("LOCALPATH_CSI"), filepath.Join(release, "bin/localpath-csi")} {
		binary, err := os.ReadFile(program)
		check(b, err)
		for n := range drivers[i] {
			own := filepath.Join(scratch(b), "localpath-csi")
			check(b, os.WriteFile(own, binary, 0o755))
			drivers[i][n] = daemon.Start(b, daemon.Options{Dir: scratch(b), Program: own})
			createMany(b, manyCallers, idleVolumes, creator(b, drivers[i][n]))
		}
	}
	time.Sleep(idleTime)
	var mb [2]float64
	for i := range drivers {
		var all []float64
		for _, d := range drivers[i] {
			status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", d.Pid()))
			check(b, errors.Join(err, d.Stop()))
			all = append(all, residentMB(b, string(status)))
		}
		slices.Sort(all)
		b.Logf("Idle memory in MB: %.1f", all)
		mb[i] = all[len(all)/2]
	}
	report = append(report, row{
		fmt.Sprintf("Idle memory, %d volumes", idleVolumes), fmt.Sprintf("%.3g MB", mb[0]),
		fmt.Sprintf("last release %.3g MB", mb[1]), fmt.Sprintf("%.2fx", mb[0]/mb[1]), "<= 1.05x",
		verdict(mb[0] <= 1.05*mb[1]),
	})
}

// pairedRound runs both drivers at once and alternates between them in small steps. A disk's speed drifts
// by more than 5% from one second to the next, which whole rounds in turn could not tell from a change of ours.
func pairedRound(b *testing.B, release string, round, steps int, prepare func(*daemon.Daemon) step) (cost pairedCost) {
	var next [2]step
	programs := [2]string{"", filepath.Join(release, "bin/localpath-csi")}
	for turn := range next {
		i := (round + turn) % 2
		d := daemon.Start(b, daemon.Options{Dir: scratch(b), Program: programs[i]})
		defer func() { check(b, d.Stop()) }()
		next[i] = prepare(d)
		next[i]() // warms the connection and the threads
	}
	settle(b)
	for n := range steps {
		for turn := range next {
			i := (round + n + turn) % 2
			cost[i] += next[i]() / time.Duration(steps)
		}
	}
	return cost
}

// mounting leaves the unmount out of the time.
func mounting(b *testing.B, d *daemon.Daemon) step {
	volume, err := createVolume(b, d, newName())
	check(b, err)
	return func() time.Duration {
		id, target := volume.GetVolumeId(), filepath.Join(d.Dir, newName())
		request := &csi.NodePublishVolumeRequest{VolumeId: id, TargetPath: target, VolumeCapability: mountable[0]}
		took := timed(func() { _, err = d.NodePublishVolume(b.Context(), request) })
		check(b, err)
		_, err = d.NodeUnpublishVolume(b.Context(), &csi.NodeUnpublishVolumeRequest{VolumeId: id, TargetPath: target})
		check(b, err)
		return took
	}
}
