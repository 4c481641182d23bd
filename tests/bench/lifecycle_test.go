//go:build bench

package bench

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/localpath-csi/localpath-csi/tests/daemon"
)

// provisioner is the driver or one of its floors, on a disk of its own.
type provisioner struct {
	disk   string
	create func(name string) (id string, err error)
	delete func(id string) error
	stop   func() error
}

func overSocket(b *testing.B, d *daemon.Daemon) provisioner {
	return provisioner{
		disk: d.Disks[0], stop: d.Stop,
		create: func(name string) (string, error) {
			made, err := createVolume(b, d, name)
			return made.GetVolumeId(), err
		},
		delete: func(id string) error {
			_, err := d.DeleteVolume(b.Context(), &csi.DeleteVolumeRequest{VolumeId: id})
			return err
		},
	}
}

func (p provisioner) createAll(b *testing.B, callers, count int) []string {
	ids := make([]string, count)
	inParallel(b, callers, count, func(i int) (err error) {
		ids[i], err = p.create(newName())
		return err
	})
	return ids
}

func (p provisioner) deleteAll(b *testing.B, callers int, ids []string) {
	inParallel(b, callers, len(ids), func(i int) error { return p.delete(ids[i]) })
}

func (p provisioner) awaitPurge(b *testing.B) {
	awaitEmpty(b, filepath.Join(p.disk, ".localpath", "trash"))
}

// driverAndFloors gives the driver, the bare loop, and the bare loop behind gRPC.
func driverAndFloors(b *testing.B) []provisioner {
	root := filepath.Join(scratch(b), "disk")
	bare, err := openBareDisk(root)
	check(b, err)
	self, err := os.Executable()
	check(b, err)
	return []provisioner{
		overSocket(b, startDriver(b)),
		{root, bare.create, bare.delete, bare.close},
		overSocket(b, daemon.Start(b, daemon.Options{Dir: scratch(b), Program: self})),
	}
}

// turns prepares a provisioner for so many turns of so many calls, and gives what takes one.
type turns func(p provisioner, callers, count, calls int) func() time.Duration

// compareWithFloors changes sides every few calls, since a disk's speed drifts from one second to the next.
func compareWithFloors(b *testing.B, verb string, prepare turns) {
	for _, callers := range []int{1, manyCallers} {
		calls := max(4*callers, 16)
		count := max(createsInRound/calls, 1)
		samples := make([][]time.Duration, 3)
		for range socketRounds {
			provisioners := driverAndFloors(b)
			var trials []func() time.Duration
			for _, p := range provisioners {
				turn := prepare(p, callers, count+1, calls)
				turn() // warms the connection and the threads
				trials = append(trials, func() time.Duration { return turn() / time.Duration(calls) })
			}
			settle(b)
			for i, times := range sampleTurns(count, trials...) {
				samples[i] = append(samples[i], times...)
				check(b, provisioners[i].stop())
			}
		}
		costs, what := medians(b, samples), fmt.Sprintf("%s, %d at a time", verb, callers)
		reportWithin(what, costs[0], "bare loop", costs[1], 1.3)
		reportBeside(what, costs[0], "bare loop behind gRPC", costs[2])
		reportBeside(what+", bare loop behind gRPC", costs[2], "bare loop", costs[1])
	}
}

func BenchmarkSocketCreate(b *testing.B) {
	compareWithFloors(b, "Create", func(p provisioner, callers, _, calls int) func() time.Duration {
		return func() time.Duration { return timed(func() { p.createAll(b, callers, calls) }) }
	})
}

func BenchmarkSocketDeleteEmpty(b *testing.B) {
	compareWithFloors(b, "Delete", func(p provisioner, callers, count, calls int) func() time.Duration {
		ids := p.createAll(b, manyCallers, count*calls)
		return func() time.Duration {
			took := timed(func() { p.deleteAll(b, callers, ids[:calls]) })
			ids = ids[calls:]
			p.awaitPurge(b)
			return took
		}
	})
}
