//go:build bench

package bench

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/tests/daemon"
)

var (
	scaleVolumes = size("BENCH_SCALE_VOLUMES", 5000, 100)
	scaleRounds  = size("BENCH_SCALE_ROUNDS", 3, 1)
)

const (
	scaleFactor = 10
	// inProportion leaves a fifth for noise.
	inProportion = 1.2 * scaleFactor
)

// crowdedNode is a driver with many volumes.
type crowdedNode struct {
	*daemon.Daemon
	volumes int
	ids     []string
}

// inOwnNamespace gives a program that runs the driver where its thousands of mounts burden no other process.
func inOwnNamespace(b *testing.B) string {
	b.Setenv("BENCH_DRIVER", daemon.Binary(b))
	program := filepath.Join(scratch(b), "driver")
	check(b, os.WriteFile(program,
		[]byte("#!/bin/sh\nexec unshare --mount --propagation slave \"$BENCH_DRIVER\" \"$@\"\n"), 0o755))
	return program
}

// BenchmarkSocketScaleVolumes takes nodes through their volumes' lives, in turn with nodes that have a tenth as many.
func BenchmarkSocketScaleVolumes(b *testing.B) {
	program := inOwnNamespace(b)
	var nodes [2][]*crowdedNode
	for i, volumes := range []int{scaleVolumes, max(scaleVolumes/scaleFactor, 1)} {
		for range scaleRounds {
			d := daemon.Start(b, daemon.Options{Dir: scratch(b), Program: program})
			nodes[i] = append(nodes[i], &crowdedNode{Daemon: d, volumes: volumes})
		}
	}
	compare := func(what string, work func(*crowdedNode) time.Duration) {
		trial := func(left []*crowdedNode) func() time.Duration {
			return func() time.Duration {
				node := left[0]
				left = left[1:]
				settle(b)
				return work(node)
			}
		}
		took := takeTurns(b, scaleRounds, trial(nodes[0]), trial(nodes[1]))
		reportWithin(fmt.Sprintf(what, scaleVolumes), took[0], "a tenth", took[1], inProportion)
	}
	compare("Create %d volumes", func(n *crowdedNode) time.Duration {
		return timed(func() { n.ids = overSocket(b, n.Daemon).createAll(b, manyCallers, n.volumes) })
	})
	compare("Start with %d volumes", func(n *crowdedNode) time.Duration { return timeStart(b, n.Daemon, n.ids[0]) })
	compare("List %d volumes", func(n *crowdedNode) time.Duration { return n.timeList(b) })
	compare("Mount %d volumes", func(n *crowdedNode) time.Duration { return timed(func() { n.mountAll(b) }) })
	bare := takeTurns(b, scaleRounds,
		func() time.Duration { return timeBareBinds(b, nodes[0][0].volumes) },
		func() time.Duration { return timeBareBinds(b, nodes[1][0].volumes) })
	reportBeside(fmt.Sprintf("Bind %d folders, bare loop", scaleVolumes), bare[0], "a tenth", bare[1])

	time.Sleep(idleTime)
	var idle [2]float64
	for i := range nodes {
		var all []float64
		for _, n := range nodes[i] {
			all = append(all, statusMB(b, n.Daemon, residentLine))
		}
		slices.Sort(all)
		idle[i] = all[len(all)/2]
	}
	reportMemoryInProportion(fmt.Sprintf("Idle memory, %d mounted volumes", scaleVolumes), idle)

	compare("Delete one beside %d mounts", func(n *crowdedNode) time.Duration {
		p := overSocket(b, n.Daemon)
		ids := p.createAll(b, manyCallers, manyCallers)
		defer p.awaitPurge(b)
		return timed(func() { p.deleteAll(b, 1, ids) }) / manyCallers
	})
	compare("Unmount %d volumes", func(n *crowdedNode) time.Duration { return timed(func() { n.unmountAll(b) }) })
	compare("Delete and purge %d volumes", func(n *crowdedNode) time.Duration {
		p := overSocket(b, n.Daemon)
		return timed(func() {
			p.deleteAll(b, manyCallers, n.ids)
			p.awaitPurge(b)
		})
	})
}

func (n *crowdedNode) timeList(b *testing.B) time.Duration {
	const repeats = 20 // so that a short list meets its share of garbage collections too
	return timed(func() {
		for range repeats {
			listed, err := n.ListVolumes(b.Context(), &csi.ListVolumesRequest{})
			check(b, err)
			if len(listed.GetEntries()) != n.volumes {
				b.Fatalf("%d of %d volumes are listed", len(listed.GetEntries()), n.volumes)
			}
		}
	}) / repeats
}

func (n *crowdedNode) target(i int) string { return filepath.Join(n.Dir, "target-"+strconv.Itoa(i)) }

func (n *crowdedNode) mountAll(b *testing.B) {
	inParallel(b, manyCallers, n.volumes, func(i int) error {
		_, err := n.NodePublishVolume(b.Context(),
			&csi.NodePublishVolumeRequest{VolumeId: n.ids[i], TargetPath: n.target(i), VolumeCapability: mountable[0]})
		return err
	})
}

func (n *crowdedNode) unmountAll(b *testing.B) {
	inParallel(b, manyCallers, n.volumes, func(i int) error {
		_, err := n.NodeUnpublishVolume(b.Context(),
			&csi.NodeUnpublishVolumeRequest{VolumeId: n.ids[i], TargetPath: n.target(i)})
		return err
	})
}

// timeBareBinds is the kernel's share of mountAll. For each bind it looks at all mounts below the source's own mount.
func timeBareBinds(b *testing.B, count int) (took time.Duration) {
	top := scratch(b)
	source := func(i int) string { return filepath.Join(top, strconv.Itoa(i)) }
	inParallel(b, 1, count, func(i int) error { return os.MkdirAll(source(i)+"/target", 0o755) })
	check(b, linux.OnScratchThread(func() error {
		err := unix.Unshare(unix.CLONE_NEWNS)
		if err == nil {
			err = unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, "")
		}
		took = timed(func() {
			for i := 0; i < count && err == nil; i++ {
				err = unix.Mount(source(i), source(i)+"/target", "", unix.MS_BIND, "")
			}
		})
		return err
	}))
	return took
}

// largeVolume is the only volume of its driver.
type largeVolume struct {
	driver *daemon.Daemon
	volume *csi.Volume
	files  int
}

// BenchmarkSocketScaleFiles takes a volume of very many files through its life, in turn with one of a tenth as many.
func BenchmarkSocketScaleFiles(b *testing.B) {
	var volumes [2]largeVolume
	for i, files := range []int{manyFiles, manyFiles / scaleFactor} {
		d := startDriver(b)
		volumes[i] = largeVolume{d, createSized(b, d, 1<<30, nil), files}
		fill(b, pathOf(b, volumes[i].volume), files)
	}
	compare := func(what string, rounds int, work func(largeVolume)) {
		trial := func(v largeVolume) func() time.Duration {
			return func() time.Duration {
				settle(b)
				return timed(func() { work(v) })
			}
		}
		took := takeTurns(b, rounds, trial(volumes[0]), trial(volumes[1]))
		reportWithin(fmt.Sprintf("%s of %d files", what, manyFiles), took[0], "a tenth", took[1], inProportion)
	}
	// This is the driver's walk without its pauses, which only stretch it to a fixed share of the time.
	compare("Usage scan", scaleRounds, func(v largeVolume) {
		found, err := tree.Measure(openDir(b, pathOf(b, v.volume)), ".", func(int) error { return nil })
		check(b, err)
		if found.Inodes < int64(v.files) {
			b.Fatalf("the scan found %d of %d files", found.Inodes, v.files)
		}
	})
	compare("Snapshot", 1, func(v largeVolume) { takeSnapshot(b, v.driver, v.volume) })
	compare("Delete and purge", 1, func(v largeVolume) {
		p := overSocket(b, v.driver)
		check(b, p.delete(v.volume.GetVolumeId()))
		p.awaitPurge(b)
	})
	reportMemoryInProportion(fmt.Sprintf("Peak memory, %d files", manyFiles),
		[2]float64{statusMB(b, volumes[0].driver, peakLine), statusMB(b, volumes[1].driver, peakLine)})
}

func statusMB(b *testing.B, d *daemon.Daemon, line *regexp.Regexp) float64 {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", d.Pid()))
	check(b, err)
	return lineMB(b, string(status), line)
}

func reportMemoryInProportion(what string, mb [2]float64) {
	report = append(report, row{
		what, fmt.Sprintf("%.3g MB", mb[0]), fmt.Sprintf("a tenth %.3g MB", mb[1]), fmt.Sprintf("%.2fx", mb[0]/mb[1]),
		fmt.Sprintf("<= %dx", scaleFactor), verdict(mb[0] <= scaleFactor*mb[1]),
	})
}
