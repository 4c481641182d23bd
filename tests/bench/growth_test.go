//go:build bench

package bench

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

var growthRounds = size("BENCH_GROWTHS", 7, 2)

// BenchmarkClusterGrowth times a mounted claim from its larger request to the new size in its status.
func BenchmarkClusterGrowth(b *testing.B) {
	l := startLab(b)
	node := l.NewNode(harness.NodeConfig{})
	node.NewDisk("ext4", "16G").MountAtBoot(harness.DefaultDisk)
	node.Boot()
	node.WaitDriver()
	xfs := l.CreateClass(harness.Parameters(map[string]string{"sizeLimit": "hard", "fstype": "xfs"}))
	l.CreateClaim("soft", harness.Size("1Gi"))
	l.CreateClaim("image", harness.Class(xfs), harness.Size("1Gi"))
	l.CreateClaim("block", harness.Class(harness.SizedClass), harness.Block, harness.Size("1Gi"))
	l.RunPod("app", harness.Mount("soft"), harness.Mount("image"), harness.Device("block"), harness.On(node))
	// Only a running kubelet lets go of the loop device that it holds on a raw volume.
	l.Cleanup(func() { l.DeletePod("app") })

	claims := []string{"soft", "image", "block"}
	var trials []func() time.Duration
	for _, claim := range claims {
		mebibytes := 1024
		trials = append(trials, func() time.Duration {
			mebibytes += 128
			return l.grow(claim, fmt.Sprintf("%dMi", mebibytes))
		})
	}
	for i, took := range takeTurns(b, growthRounds, trials...) {
		reportUnder("Growth of a mounted volume, "+claims[i], took.Seconds(), 5, "s")
	}
}

func (l *lab) grow(name, size string) time.Duration {
	time.Sleep(rand.N(time.Second)) // off the kubelet's beat
	grown := func(event watch.Event) bool {
		claim, ok := event.Object.(*corev1.PersistentVolumeClaim)
		return ok && claim.Name == name && claim.Status.Capacity.Storage().Equal(resource.MustParse(size))
	}
	return l.timeUntil(l.Client.CoreV1().PersistentVolumeClaims(l.Namespace).Watch, 1, grown,
		func() { l.Request(name, size) })
}
