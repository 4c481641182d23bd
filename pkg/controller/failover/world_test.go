package failover

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/placement"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// kind is the API server's objects of one kind. The world's lock guards it.
type kind[T any, P interface {
	*T
	object
	DeepCopy() *T
}] struct {
	w        *world
	objects  map[string]P
	follower *kube.Follower[P]
}

func (k *kind[T, P]) follow(ctx context.Context, follower kube.Follower[P]) {
	k.w.mu.Lock()
	k.follower = &follower
	var all []P
	for _, o := range k.objects {
		all = append(all, o.DeepCopy())
	}
	follower.Listed(all)
	k.w.mu.Unlock()
	<-ctx.Done()
	k.w.mu.Lock()
	defer k.w.mu.Unlock()
	k.follower = nil
}

func (k *kind[T, P]) put(o P) {
	k.w.mu.Lock()
	defer k.w.mu.Unlock()
	if k.objects[o.GetName()] = o.DeepCopy(); k.follower != nil {
		k.follower.Changed(o.DeepCopy(), false)
	}
}

func (k *kind[T, P]) remove(name string) {
	k.w.mu.Lock()
	defer k.w.mu.Unlock()
	if k.follower != nil {
		k.follower.Changed(k.objects[name], true)
	}
	delete(k.objects, name)
}

func (k *kind[T, P]) get(name string) P {
	k.w.mu.Lock()
	defer k.w.mu.Unlock()
	return k.objects[name].DeepCopy()
}

func (k *kind[T, P]) edit(name string, change func(P)) {
	o := k.get(name)
	change(o)
	k.put(o)
}

func (k *kind[T, P]) all() (all []T) {
	k.w.mu.Lock()
	defer k.w.mu.Unlock()
	for _, name := range slices.Sorted(maps.Keys(k.objects)) {
		all = append(all, *k.objects[name].DeepCopy())
	}
	return all
}

func (k *kind[T, P]) Get(_ context.Context, name string) (P, error) {
	if o := k.get(name); o != nil || k.w.failure() != nil {
		return o, k.w.failure()
	}
	return nil, apierrors.NewNotFound(schema.GroupResource{}, name)
}

func (k *kind[T, P]) Update(_ context.Context, o P) error { k.put(o); return nil }

func (k *kind[T, P]) join(w *world) { k.w, k.objects = w, map[string]P{} }

// world is a cluster with a Controller, in which only the test plays the nodes. No move gets anywhere by itself.
type world struct {
	*testing.T
	mu      sync.Mutex
	pvs     kind[corev1.PersistentVolume, *corev1.PersistentVolume]
	claims  kind[corev1.PersistentVolumeClaim, *corev1.PersistentVolumeClaim]
	classes kind[storagev1.StorageClass, *storagev1.StorageClass]
	nodes   kind[corev1.Node, *corev1.Node]
	drivers kind[v1alpha1.LocalPathNode, *v1alpha1.LocalPathNode]
	moves   kind[v1alpha1.VolumeMove, *v1alpha1.VolumeMove]
	pods    kind[corev1.Pod, *corev1.Pod]
	events  []string
	reads   int
	outage  error
}

// run gives a test a cluster with one node for each letter.
func run(t *testing.T, name, nodes string, test func(w *world)) {
	t.Run(name, func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			w := &world{T: t}
			for _, k := range []interface{ join(*world) }{
				&w.pvs, &w.claims, &w.classes, &w.nodes, &w.drivers, &w.moves, &w.pods,
			} {
				k.join(w)
			}
			w.classes.put(&storagev1.StorageClass{ObjectMeta: named("local")})
			for _, node := range nodes {
				w.addNode(string(node))
			}
			ctx, stop := context.WithCancel(t.Context())
			var running sync.WaitGroup
			defer running.Wait()
			defer stop()
			running.Go(func() {
				New(Options{
					Moves: w, Volumes: &w.pvs, Nodes: &w.nodes, Raise: w.raise, Objects: w.objects,
					Watch: Watches{
						w.pvs.follow, w.claims.follow, w.classes.follow, w.nodes.follow, w.drivers.follow,
						w.moves.follow, w.pods.follow,
					},
				}).Run(ctx)
			})
			test(w)
		})
	})
}

func named(name string) metav1.ObjectMeta { return metav1.ObjectMeta{Name: name, UID: types.UID(name)} }

func (w *world) failure() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.outage
}

func (w *world) setAway(away bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.outage = nil; away {
		w.outage = errors.New("connection refused")
	}
}

func (w *world) raise(_ context.Context, e *corev1.Event) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.events = append(w.events, e.InvolvedObject.Name+" "+e.Reason+" "+e.Message)
	return nil
}

func (w *world) objects(context.Context) (placement.Objects, error) {
	o := placement.Objects{
		Nodes: w.nodes.all(), Pods: w.pods.all(), PVCs: w.claims.all(), PVs: w.pvs.all(), Classes: w.classes.all(),
		Drivers: w.drivers.all(),
	}
	for _, m := range w.moves.all() {
		o.Moves = append(o.Moves, movestore.Summarize(&m))
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.reads++
	return o, w.outage
}

func (w *world) Begin(_ context.Context, spec movestore.Spec) (string, error) {
	plan, err := spec.Plan()
	if err != nil {
		w.Error(err)
		return "", err
	}
	m := &v1alpha1.VolumeMove{ObjectMeta: named(fmt.Sprint("move-", len(w.moves.all())))}
	m.Spec = v1alpha1.VolumeMoveSpec{
		Plan: plan, To: spec.To, Failover: spec.Failover, MaxLossSeconds: spec.MaxLossSeconds,
	}
	m.CreationTimestamp, m.Status.From, m.Status.Volumes = metav1.Now(), plan.From, plan.Volumes
	m.Status.Enter(v1alpha1.MoveStarting)
	w.moves.put(m)
	return m.Name, nil
}

func (w *world) Cancel(_ context.Context, name string) error {
	w.end(name, movestore.Cancelled)
	return nil
}

// end takes a move's PVs to its destination, unless there is a reason.
func (w *world) end(name, reason string) {
	m := w.moves.get(name)
	for i, v := range m.Status.Volumes {
		if reason == "" {
			m.Status.Volumes[i].Copy.ID = idOn(m.Spec.To, v.PV)
			w.pvs.edit(v.PV, func(pv *corev1.PersistentVolume) {
				pv.Spec.CSI.VolumeHandle = string(idOn(m.Spec.To, v.PV))
				pv.Spec.NodeAffinity = pvinfo.Affinity(m.Spec.To)
				delete(pv.Annotations, v1alpha1.StandbyAnnotation)
			})
		}
	}
	m.Status.Reason = reason
	m.Status.Enter(v1alpha1.MoveEnded)
	w.moves.put(m)
}

func diskOf(node string) volume.DiskID { return volume.DiskID(strings.Repeat(node, 16)) }

func idOn(node, name string) volume.ID { return volume.ID(string(diskOf(node)) + "-00000000-" + name) }

func (w *world) addNode(name string) {
	node := &corev1.Node{ObjectMeta: named(name)}
	node.Labels = map[string]string{volume.TopologyKey: name, corev1.LabelHostname: name}
	node.Status.Allocatable = corev1.ResourceList{corev1.ResourcePods: resource.MustParse("10")}
	w.nodes.put(node)
	w.setReady(name, true)
	driver := &v1alpha1.LocalPathNode{ObjectMeta: named(name)}
	driver.Status.Conditions = []metav1.Condition{v1alpha1.Condition(v1alpha1.ConditionReady, true, "DiskOnline", "")}
	w.drivers.put(driver)
	w.setDisk(name, diskOf(name), nodeapi.DiskOnline)
}

func (w *world) setDisk(node string, id volume.DiskID, state string) {
	w.drivers.edit(node, func(d *v1alpha1.LocalPathNode) {
		d.Status.Disks = []v1alpha1.DiskStatus{{ID: id, State: state}}
	})
}

func (w *world) setReady(name string, ready bool) {
	status := map[bool]corev1.ConditionStatus{true: corev1.ConditionTrue, false: corev1.ConditionUnknown}[ready]
	w.nodes.edit(name, func(n *corev1.Node) {
		n.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: status}}
	})
}

func (w *world) taint(name string) {
	w.nodes.edit(name, func(n *corev1.Node) {
		n.Spec.Taints = []corev1.Taint{{Key: corev1.TaintNodeOutOfService, Effect: corev1.TaintEffectNoExecute}}
	})
}

func (w *world) cordon(name string) {
	w.nodes.edit(name, func(n *corev1.Node) { n.Spec.Unschedulable = true })
}

// addVolume makes a claim and a PV of one name. Each setting is KEY=VALUE.
func (w *world) addVolume(name, node string, settings ...string) {
	claim := &corev1.PersistentVolumeClaim{ObjectMeta: named(name)}
	claim.Namespace, claim.Spec.VolumeName = "shop", name
	w.claims.put(claim)
	w.set(name, settings...)
	pv := &corev1.PersistentVolume{ObjectMeta: named(name)}
	pv.Spec.CSI = &corev1.CSIPersistentVolumeSource{Driver: volume.DriverName, VolumeHandle: string(idOn(node, name))}
	pv.Spec.ClaimRef = &corev1.ObjectReference{Namespace: "shop", Name: name, UID: claim.UID}
	pv.Spec.NodeAffinity, pv.Spec.StorageClassName, pv.Status.Phase = pvinfo.Affinity(node), "local", corev1.VolumeBound
	w.pvs.put(pv)
}

func (w *world) set(claim string, settings ...string) {
	w.claims.edit(claim, func(c *corev1.PersistentVolumeClaim) {
		for _, setting := range settings {
			key, value, _ := strings.Cut(setting, "=")
			metav1.SetMetaDataAnnotation(&c.ObjectMeta, volume.DriverName+"/"+key, value)
		}
	})
}

// addPod makes a pod that is ready, or unscheduled for no node. Its owner is its name up to the hyphen.
func (w *world) addPod(name, node string, claims ...string) {
	owner, _, _ := strings.Cut(name, "-")
	pod := &corev1.Pod{ObjectMeta: named(name)}
	pod.Namespace, pod.Spec.NodeName, pod.Labels = "shop", node, map[string]string{"app": owner}
	pod.OwnerReferences = []metav1.OwnerReference{{Kind: "ReplicaSet", UID: types.UID(owner), Controller: new(true)}}
	for _, claim := range claims {
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{VolumeSource: corev1.VolumeSource{
			PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim},
		}})
	}
	if node != "" {
		pod.Status.Conditions = []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}}
	}
	w.pods.put(pod)
}

func (w *world) evict(name string) {
	w.pods.edit(name, func(pod *corev1.Pod) {
		pod.DeletionTimestamp = new(metav1.Now())
		pod.Status.Conditions = []corev1.PodCondition{{Type: corev1.DisruptionTarget, Status: corev1.ConditionTrue}}
	})
}

// protect makes the volume "data" on a, with a pod and a whole standby on b.
func (w *world) protect(settings ...string) {
	w.addPod("db-0", "a", "data")
	w.addVolume("data", "a", append([]string{"standby=1m"}, settings...)...)
	w.wantStandby("data", "b")
	w.report("data", v1alpha1.StandbyReport{Whole: true})
	time.Sleep(2 * time.Second)
}

func (w *world) assignment(pv string) v1alpha1.Assignment {
	a, _ := pvinfo.Assignment(w.pvs.get(pv))
	return a
}

func (w *world) report(pv string, report v1alpha1.StandbyReport) {
	a := w.assignment(pv)
	report.Source, report.Token = a.Volume, a.Token
	w.drivers.edit(a.Node, func(d *v1alpha1.LocalPathNode) {
		if d.Status.Standbys == nil {
			d.Status.Standbys = map[string]v1alpha1.StandbyReport{}
		}
		d.Status.Standbys[pv] = report
	})
}

func (w *world) wantStandby(pv, node string) {
	w.Helper()
	time.Sleep(2 * time.Second)
	if a := w.assignment(pv); a.Node != node {
		w.Fatalf("the standby of %s is %+v, want it on %q", pv, a, node)
	}
}

// wantMoves waits, and then compares the moves under way, each as "CAUSE TO PV=CONTENT...".
func (w *world) wantMoves(after time.Duration, want ...string) {
	w.Helper()
	time.Sleep(after)
	var got []string
	for _, m := range w.moves.all() {
		words := []string{string(m.Spec.Failover), m.Spec.To}
		for _, v := range m.Spec.Plan.Volumes {
			words = append(words, strings.TrimSuffix(v.PV+"="+string(v.Content), "="))
		}
		if m.Status.Phase != v1alpha1.MoveEnded {
			got = append(got, strings.TrimSpace(strings.Join(words, " ")))
		}
	}
	if !slices.Equal(got, want) {
		w.Fatalf("the moves are %q, want %q; events: %q", got, want, w.told(""))
	}
}

func (w *world) told(parts ...string) []string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(w.events), func(event string) bool {
		return slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(event, part) })
	})
}

func (w *world) wantEvent(parts ...string) {
	w.Helper()
	if len(w.told(parts...)) == 0 {
		w.Fatalf("no event has %q: %q", parts, w.told(""))
	}
}
