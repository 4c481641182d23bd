//go:build bench

package bench

import (
	"fmt"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

func BenchmarkClusterPodStart(b *testing.B) {
	l := startLab(b)
	l.installPeer()
	static := l.staticClass(storagev1.VolumeBindingWaitForFirstConsumer)
	l.makeStaticPVs(static, l.nodes[0], podRounds+1)

	trial := func(class string, rounds int) func() time.Duration {
		l.startPod(class, class != static, 0) // a node's first pod also unpacks its image
		round := 0
		return func() time.Duration {
			round++
			return l.startPod(class, class != static, time.Duration(round)*time.Second/time.Duration(rounds))
		}
	}
	took := takeTurns(b, podRounds, trial(harness.ShippedClass, podRounds), trial(static, podRounds))
	peerRounds := (podRounds + 4) / 5 // it is only there to be seen, and is slow to clean up
	took = append(took, takeTurns(b, peerRounds, trial(peerClass, peerRounds))...)
	reportWithin("Claim and pod to Running", took[0], "static PV", took[1], 1.1)
	reportBeside("The same with local-path", took[2], "static PV", took[1])
}

// startPod times a new claim and its pod, then removes them.
func (l *lab) startPod(class string, provisioned bool, phase time.Duration) time.Duration {
	// The kubelet looks at its containers once a second, so the trials begin at even steps through a second.
	time.Sleep(time.Until(time.Now().Add(-phase).Truncate(time.Second).Add(time.Second + phase)))
	name := newName()[:12]
	took := l.timeUntil(l.Client.CoreV1().Pods(l.Namespace).Watch, 1, running, func() {
		l.CreateClaim(name, harness.Class(class))
		l.CreatePod(name, harness.Mount(name), harness.On(l.nodes[0]))
	})
	pv := l.Claim(name).Spec.VolumeName
	l.DeletePod(name)
	l.DeleteClaim(name)
	if provisioned {
		l.Eventually("PV "+pv+" to go", func() error {
			return harness.Gone(l.Client.CoreV1().PersistentVolumes().Get(l.Ctx, pv, metav1.GetOptions{}))
		})
	}
	return took
}

func BenchmarkClusterBurst(b *testing.B) {
	l := startLab(b)
	l.installPeer()
	// One run of the peer takes minutes, so ours runs before and after it and the mean counts.
	bindBefore, deleteBefore := l.bindBurst(harness.ShippedClass, true), l.deleteBurst()
	peerBind, peerDelete := l.bindBurst(peerClass, true), l.deleteBurst()
	bindAfter, deleteAfter := l.bindBurst(harness.ShippedClass, true), l.deleteBurst()
	b.Logf("ours bound in %s and %s, and deleted in %s and %s", short(bindBefore), short(bindAfter),
		short(deleteBefore), short(deleteAfter))

	static := l.staticClass(storagev1.VolumeBindingImmediate)
	l.makeStaticPVs(static, l.nodes[0], burstClaims)
	floor := l.bindBurst(static, false)

	bind, what := (bindBefore+bindAfter)/2, fmt.Sprintf("%d claims at once", burstClaims)
	reportFaster(what+", to Bound", bind, "local-path", peerBind, 9)
	reportBeside(what+", to Bound", bind, "static PVs", floor)
	reportFaster(what+", to PVs gone", (deleteBefore+deleteAfter)/2, "local-path", peerDelete, 10)
}

// bindBurst times claims from their creation to Bound.
// Each burst starts after a rest, in which the controllers' queues drain and their rate limits refill.
func (l *lab) bindBurst(class string, selectNode bool) time.Duration {
	claims := l.Client.CoreV1().PersistentVolumeClaims(l.Namespace)
	time.Sleep(restTime)
	return l.timeUntil(claims.Watch, burstClaims, bound, func() {
		inParallel(l.b, manyCallers, burstClaims, func(i int) error {
			claim := harness.NewClaim(newName()[:16], harness.Class(class))
			if selectNode {
				harness.SelectedNode(l.nodes[i%len(l.nodes)])(claim)
			}
			_, err := claims.Create(l.Ctx, claim, metav1.CreateOptions{})
			return err
		})
	})
}

func (l *lab) deleteBurst() time.Duration {
	claims := l.Client.CoreV1().PersistentVolumeClaims(l.Namespace)
	time.Sleep(restTime)
	return l.timeUntil(l.Client.CoreV1().PersistentVolumes().Watch, burstClaims, deleted, func() {
		l.Must(claims.DeleteCollection(l.Ctx, metav1.DeleteOptions{}, metav1.ListOptions{}))
	})
}

func BenchmarkClusterMemory(b *testing.B) {
	node := startLab(b).AddNode(harness.NodeConfig{})
	// Straight to the socket: the driver cannot tell, and so many claims would take minutes.
	socket := node.File("/var/lib/kubelet/plugins/" + harness.DriverName + "/csi.sock")
	conn, err := grpc.NewClient("unix://"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	check(b, err)
	createMany(b, manyCallers, idleVolumes, creator(b, csi.NewControllerClient(conn)))
	check(b, conn.Close())
	time.Sleep(idleTime)
	reportMemory(b, "in the DaemonSet", node.Run(`cat "/proc/$(pgrep --oldest --exact localpath-csi)/status"`))
}
