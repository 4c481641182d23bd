//go:build bench

package bench

import (
	"context"
	"fmt"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
	watchtools "k8s.io/client-go/tools/watch"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

const peerClass = "local-path"

// lab is a cluster of one benchmark's own, with the shipped manifest installed.
type lab struct {
	*harness.Scenario
	b     *testing.B
	nodes []*harness.Node
}

func startLab(b *testing.B, beforeInstall ...func(*harness.Cluster) error) *lab {
	b.Setenv("LAB_DISK", "machine")
	cluster, err := harness.Start()
	check(b, err)
	b.Cleanup(func() { check(b, cluster.Close()) })
	s := cluster.Scenario(b)
	s.NeedLab("it loads images and reads the nodes' files")
	for _, step := range beforeInstall {
		check(b, step(cluster))
	}
	check(b, cluster.InstallDriver())
	return &lab{s, b, s.SharedNodes(2)}
}

// installPeer applies local-path-provisioner's own manifest, unchanged, from its Go module.
func (l *lab) installPeer() {
	l.LoadPeer()
	l.Must(l.Apply(l.PeerManifest()))
	_, err := l.Kubectl("rollout", "status", "--namespace", "local-path-storage", "deployment/local-path-provisioner")
	l.Must(err)
}

// staticClass makes a class that provisions nothing.
func (l *lab) staticClass(mode storagev1.VolumeBindingMode) string {
	return l.CreateClass(func(class *storagev1.StorageClass) {
		class.Provisioner, class.VolumeBindingMode = "kubernetes.io/no-provisioner", &mode
	})
}

// makeStaticPVs makes local PVs on a node and waits until they can be claimed.
func (l *lab) makeStaticPVs(class string, node *harness.Node, count int) {
	claim := harness.NewClaim("").Spec
	var names, paths []string
	for i := range count {
		name := fmt.Sprintf("%s-%s-%d", class, node.Name, i)
		path := "/srv/static/" + name
		_, err := l.Client.CoreV1().PersistentVolumes().Create(l.Ctx, &corev1.PersistentVolume{
			ObjectMeta: metav1.ObjectMeta{Name: name},
			Spec: corev1.PersistentVolumeSpec{
				StorageClassName:       class,
				Capacity:               claim.Resources.Requests,
				AccessModes:            claim.AccessModes,
				PersistentVolumeSource: corev1.PersistentVolumeSource{Local: &corev1.LocalVolumeSource{Path: path}},
				NodeAffinity: &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{
					NodeSelectorTerms: []corev1.NodeSelectorTerm{{MatchExpressions: []corev1.NodeSelectorRequirement{
						{Key: corev1.LabelHostname, Operator: corev1.NodeSelectorOpIn, Values: []string{node.Hostname}},
					}}},
				}},
			},
		}, metav1.CreateOptions{})
		l.Must(err)
		names, paths = append(names, name), append(paths, path)
	}
	node.Run(`mkdir -p "$@"`, paths...)
	for _, name := range names {
		l.WaitPV(name, corev1.VolumeAvailable)
	}
}

type watchFunc func(context.Context, metav1.ListOptions) (watch.Interface, error)

// timeUntil is the time from the start of act until count objects have each had an event that done accepts.
// It watches, since polling would round the time and load the API server.
func (l *lab) timeUntil(open watchFunc, count int, done func(watch.Event) bool, act func()) time.Duration {
	ctx, cancel := context.WithTimeout(l.Ctx, patience)
	defer cancel()
	now, err := l.Client.CoreV1().Namespaces().List(ctx, metav1.ListOptions{Limit: 1})
	l.Must(err)
	// The API server drops a watch that falls behind in a burst. This one resumes where it was.
	watcher, err := watchtools.NewRetryWatcherWithContext(ctx, now.ResourceVersion,
		&cache.ListWatch{WatchFuncWithContext: cache.WatchFuncWithContext(open)})
	l.Must(err)
	defer watcher.Stop()
	finished := make(chan time.Time, 1)
	go func() {
		defer close(finished)
		seen := map[string]bool{}
		for event := range watcher.ResultChan() {
			if object, ok := event.Object.(metav1.Object); ok && done(event) {
				seen[object.GetName()] = true
			}
			if len(seen) == count {
				finished <- time.Now()
				return
			}
		}
	}()
	start := time.Now()
	act()
	end, ok := <-finished
	if !ok {
		l.b.Fatalf("the watch ended after %s, before all %d objects were done", short(time.Since(start)), count)
	}
	return end.Sub(start)
}

func running(event watch.Event) bool {
	pod, ok := event.Object.(*corev1.Pod)
	return ok && pod.Status.Phase == corev1.PodRunning
}

func bound(event watch.Event) bool {
	claim, ok := event.Object.(*corev1.PersistentVolumeClaim)
	return ok && claim.Status.Phase == corev1.ClaimBound
}

func deleted(event watch.Event) bool { return event.Type == watch.Deleted }
