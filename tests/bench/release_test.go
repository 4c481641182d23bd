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

func BenchmarkSocketRelease(b *testing.B) {
	release := os.Getenv("BENCH_RELEASE")
	if release == "" {
		b.Skip("it needs the last release's driver: run 'make bench BENCH=SocketRelease'")
	}
	compare := func(what string, cost func(*daemon.Daemon) time.Duration) {
		trial := func(program string) func() time.Duration {
			return func() time.Duration {
				d := daemon.Start(b, daemon.Options{Dir: scratch(b), Program: program})
				defer func() { check(b, d.Stop()) }()
				return cost(d)
			}
		}
		costs := takeTurns(b, socketRounds, trial(""), trial(filepath.Join(release, "bin/localpath-csi")))
		reportWithin(what, costs[0], "last release", costs[1], 1.05)
	}
	for _, callers := range []int{1, manyCallers} {
		compare(fmt.Sprintf("Create, %d at a time", callers), func(d *daemon.Daemon) time.Duration {
			return costOfCreate(b, callers, creator(b, d))
		})
	}
	compare("Mount", func(d *daemon.Daemon) time.Duration { return costOfMount(b, d) })
}

// costOfMount leaves out the unmounts in between.
func costOfMount(b *testing.B, d *daemon.Daemon) (took time.Duration) {
	volume, err := createVolume(b, d, newName())
	check(b, err)
	settle(b)
	for range createsInRound {
		id, target := volume.GetVolumeId(), filepath.Join(d.Dir, newName())
		request := &csi.NodePublishVolumeRequest{VolumeId: id, TargetPath: target, VolumeCapability: mountable[0]}
		took += timed(func() { _, err = d.NodePublishVolume(b.Context(), request) })
		check(b, err)
		_, err = d.NodeUnpublishVolume(b.Context(), &csi.NodeUnpublishVolumeRequest{VolumeId: id, TargetPath: target})
		check(b, err)
	}
	return took / time.Duration(createsInRound)
}
