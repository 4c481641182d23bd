//go:build bench

package bench

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
)

const manyCallers = 16

// Not /tmp, which is often in memory, where a sync costs nothing.
var benchDir = cmp.Or(os.Getenv("BENCH_DIR"), "/var/tmp")

func scratch(b *testing.B) string {
	var fs unix.Statfs_t
	check(b, unix.Statfs(benchDir, &fs))
	if fs.Type == unix.TMPFS_MAGIC {
		b.Fatalf("%s is in memory: set BENCH_DIR to a folder on a disk", benchDir)
	}
	dir, err := os.MkdirTemp(benchDir, "bench")
	check(b, err)
	b.Cleanup(func() { check(b, os.RemoveAll(dir)) })
	return dir
}

// settle writes out what earlier work left in memory, or the next sync would pay for it.
func settle(b *testing.B) {
	dir, err := os.Open(benchDir)
	check(b, err)
	defer dir.Close()
	check(b, unix.Syncfs(int(dir.Fd())))
}

// inParallel shares count calls among callers.
func inParallel(b *testing.B, callers, count int, call func(i int) error) {
	var next atomic.Int64
	var group sync.WaitGroup
	errs := make([]error, callers)
	for caller := range callers {
		group.Go(func() {
			for i := int(next.Add(1)); i <= count && errs[caller] == nil; i = int(next.Add(1)) {
				errs[caller] = call(i - 1)
			}
		})
	}
	group.Wait()
	check(b, errors.Join(errs...))
}

// newName is as long as the provisioner's names, and as scattered in a directory's index.
func newName() string {
	var id [18]byte
	_, _ = rand.Read(id[:]) // never fails
	return fmt.Sprintf("pvc-%x", id)
}

var mountable = []*csi.VolumeCapability{{
	AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{}},
	AccessMode: &csi.VolumeCapability_AccessMode{Mode: csi.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER},
}}

func createVolume(b *testing.B, controller csi.ControllerClient, name string) (*csi.Volume, error) {
	response, err := controller.CreateVolume(b.Context(), &csi.CreateVolumeRequest{
		Name:               name,
		CapacityRange:      &csi.CapacityRange{RequiredBytes: 1 << 20},
		VolumeCapabilities: mountable,
		Parameters: map[string]string{
			"csi.storage.k8s.io/pv/name":       name,
			"csi.storage.k8s.io/pvc/name":      "data-" + name[4:12],
			"csi.storage.k8s.io/pvc/namespace": "bench",
		},
	})
	return response.GetVolume(), err
}

func creator(b *testing.B, controller csi.ControllerClient) func(name string) error {
	return func(name string) error {
		_, err := createVolume(b, controller, name)
		return err
	}
}

func createMany(b *testing.B, callers, count int, create func(name string) error) {
	inParallel(b, callers, count, func(int) error { return create(newName()) })
}

// costOfCreate is the time that a round of creates takes, divided by their number.
func costOfCreate(b *testing.B, callers int, create func(name string) error) time.Duration {
	createMany(b, callers, manyCallers, create) // warms the connection and the threads
	settle(b)
	return timed(func() { createMany(b, callers, createsInRound, create) }) / time.Duration(createsInRound)
}

var residentLine = regexp.MustCompile(`VmRSS:\s*(\d+) kB`)

// reportMemory takes the text of the driver's /proc/PID/status.
func reportMemory(b *testing.B, how, status string) {
	reportUnder(fmt.Sprintf("Idle memory, %d volumes, %s", idleVolumes, how), residentMB(b, status), 45, "MB")
}

func residentMB(b *testing.B, status string) float64 { return lineMB(b, status, residentLine) }

func lineMB(b *testing.B, status string, line *regexp.Regexp) float64 {
	match := line.FindStringSubmatch(status)
	if match == nil {
		b.Fatalf("nothing matches %s in the driver's status:\n%s", line, status)
	}
	kibibytes, err := strconv.ParseFloat(match[1], 64)
	check(b, err)
	return kibibytes * 1024 / 1e6
}
