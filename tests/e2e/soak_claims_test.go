//go:build e2e

package e2e

import (
	"fmt"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/tests/harness"
	"github.com/localpath-csi/localpath-csi/tests/soak"
)

const (
	podsPerWave = 4
	// A level may differ by a few connections. A leak of one for each claim is larger, even in the short run.
	spareGoroutines  = 12
	spareDescriptors = 4
	spareHeapGoal    = 2 * mebibyte // 1 KiB alive for each of 1,000 claims
	spareResident    = 8 * mebibyte
)

func TestSoakClaimsInWaves(t *testing.T) {
	s := alone(t) // the controller's level is everyone's
	waves, claims := 1, 24
	if soak.Long() {
		waves, claims = 10, 100
	}
	node := bootWithDisk(s, "4G")
	processes := map[string]*corev1.Pod{"driver": node.DriverPod(), "controller": s.ControllerPod()}

	runWave(s, node, 0, claims)
	warm := map[string]harness.Footprint{}
	for container, pod := range processes {
		s.Eventually("the metrics of the "+container, func() (err error) {
			warm[container], err = s.Footprint(pod)
			return err
		})
	}
	for wave := 1; wave <= waves; wave++ {
		runWave(s, node, wave, claims)
	}

	for container, pod := range processes {
		var now harness.Footprint
		s.Eventually(fmt.Sprintf("the %s to be back at %v", container, warm[container]), func() (err error) {
			if now, err = s.Footprint(pod); err == nil && !isLevel(warm[container], now) {
				err = fmt.Errorf("it has %v", now)
			}
			return err
		})
		t.Logf("the %s had %v after the warm-up, and has %v", container, warm[container], now)
		later, err := s.Client.CoreV1().Pods(pod.Namespace).Get(s.Ctx, pod.Name, metav1.GetOptions{})
		s.Must(err)
		equal(t, "the "+container+"'s container", harness.Container(later, container).ContainerID,
			harness.Container(pod, container).ContainerID)
	}
	soak.Survived(t, "claim made, mounted and deleted, with nothing leaked", waves*claims)
}

func isLevel(warm, now harness.Footprint) bool {
	if soak.Long() && (now.HeapGoal > warm.HeapGoal+spareHeapGoal || now.Resident > warm.Resident+spareResident) {
		return false
	}
	return now.Goroutines <= warm.Goroutines+spareGoroutines && now.Descriptors <= warm.Descriptors+spareDescriptors
}

// runWave makes claims, a quarter of them images, has pods write to each, and deletes it all.
// The first pod names its node, which gives the controller work.
func runWave(s *harness.Scenario, node *harness.Node, wave, claims int) {
	podName := func(p int) string { return fmt.Sprintf("wave%d-%d", wave, p) }
	for p := range podsPerWave {
		podOptions := []harness.PodOption{harness.On(node),
			harness.Script(`for volume in /wave*; do echo data >"$volume/file"; done
			touch /tmp/written; exec sleep 2147483647`)}
		claimOptions := []harness.ClaimOption{harness.SelectedNode(node)}
		switch p {
		case 0:
			podOptions, claimOptions = append(podOptions, nodeName(node)), nil
		case 1:
			claimOptions = append(claimOptions, harness.Class(harness.SizedClass))
		}
		for c := range claims / podsPerWave {
			claim := s.CreateClaim(fmt.Sprintf("%s-%d", podName(p), c), claimOptions...)
			podOptions = append(podOptions, harness.Mount(claim.Name))
		}
		s.CreatePod(podName(p), podOptions...)
	}
	for p := range podsPerWave {
		s.WaitRunning(podName(p))
		s.Exec(podName(p), "until [ -e /tmp/written ]; do sleep 0.1; done")
	}
	waitDriverMetric(s, node, "localpath_disk_volumes", float64(claims))

	s.Must(s.Client.CoreV1().Pods(s.Namespace).DeleteCollection(s.Ctx, metav1.DeleteOptions{}, metav1.ListOptions{}))
	s.Must(s.Client.CoreV1().PersistentVolumeClaims(s.Namespace).DeleteCollection(s.Ctx, metav1.DeleteOptions{},
		metav1.ListOptions{}))
	waitNothingLeft(s, node)
}
