//go:build bench

package bench

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/tests/harness"
)

var listedVolumes = size("BENCH_LISTED", 1000, 10)

func BenchmarkClusterListing(b *testing.B) {
	l := startLab(b)
	for _, count := range []int{listedVolumes / 2, listedVolumes - listedVolumes/2} {
		l.makeVolumes(l.AddNode(harness.NodeConfig{}), count)
	}
	time.Sleep(restTime)
	_, err := l.PluginPath()
	check(b, err)

	lister := func(run func(...string) (string, error), args ...string) func() time.Duration {
		return func() time.Duration {
			var out string
			took := timed(func() { out, err = run(args...) })
			check(b, err)
			if rows := strings.Count(out, "\n"); rows != listedVolumes || strings.Contains(out, ",un") {
				b.Fatalf("%q listed %d volumes, want %d that are healthy:\n%.500s", args, rows, listedVolumes, out)
			}
			return took
		}
	}
	took := takeTurns(b, socketRounds, lister(l.Plugin, "volumes", "-A"), lister(l.Kubectl, "get", "pv"))
	what := fmt.Sprintf("Listing %d volumes", listedVolumes)
	reportUnder(what, took[0].Seconds(), 2, "s")
	reportBeside(what, took[0], "kubectl get pv", took[1])
}

// makeVolumes goes straight to the node's socket and writes the PVs itself, since so many claims would take minutes.
func (l *lab) makeVolumes(node *harness.Node, count int) {
	socket := node.File("/var/lib/kubelet/plugins/" + harness.DriverName + "/csi.sock")
	conn, err := grpc.NewClient("unix://"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	check(l.b, err)
	defer conn.Close()
	claim := harness.NewClaim("").Spec
	inParallel(l.b, manyCallers, count, func(int) error {
		name := newName()
		made, err := csi.NewControllerClient(conn).CreateVolume(l.Ctx, &csi.CreateVolumeRequest{
			Name: name,
			VolumeCapabilities: []*csi.VolumeCapability{{
				AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{}},
				AccessMode: &csi.VolumeCapability_AccessMode{
					Mode: csi.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER,
				},
			}},
		})
		if err != nil {
			return err
		}
		_, err = l.Client.CoreV1().PersistentVolumes().Create(l.Ctx, &corev1.PersistentVolume{
			ObjectMeta: metav1.ObjectMeta{Name: name},
			Spec: corev1.PersistentVolumeSpec{
				Capacity: claim.Resources.Requests, AccessModes: claim.AccessModes,
				NodeAffinity: pvinfo.Affinity(node.Name),
				ClaimRef:     &corev1.ObjectReference{Namespace: l.Namespace, Name: name},
				PersistentVolumeSource: corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{
					Driver: harness.DriverName, VolumeHandle: made.GetVolume().GetVolumeId(),
					VolumeAttributes: made.GetVolume().GetVolumeContext(),
				}},
			},
		}, metav1.CreateOptions{})
		return err
	})
}
