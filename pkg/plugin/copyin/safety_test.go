package copyin

import (
	"context"
	"net/http"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/nodeexec"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

func nfs(server, path string) corev1.PersistentVolumeSource {
	return corev1.PersistentVolumeSource{NFS: &corev1.NFSVolumeSource{Server: server, Path: path}}
}

func hostPath(path string) corev1.PersistentVolumeSource {
	return corev1.PersistentVolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: path}}
}

func discarding(r *Request) { r.Undo, r.DiscardWrites = true, true }

func TestPVsThatReachTheSameFiles(t *testing.T) {
	local := corev1.PersistentVolumeSource{Local: &corev1.LocalVolumeSource{Path: "/a"}}
	for i, test := range []struct {
		ours, other corev1.PersistentVolumeSource
		node, chart string
		refused     bool
	}{
		{ours: nfs("s", "/a"), other: nfs("s", "/a/"), refused: true},
		{ours: nfs("s", "/a"), other: nfs("s", "/a/b"), refused: true},
		{ours: nfs("s", "/a"), other: nfs("s", "/"), refused: true},
		{ours: nfs("s", "/a"), other: nfs("s", "/"), chart: "nfs"},
		{ours: nfs("s", "/a"), other: nfs("s", "/ab")},
		{ours: nfs("s", "/a"), other: nfs("t", "/a")},
		{ours: hostPath("/a/b"), other: local, node: "node1", refused: true},
		{ours: hostPath("/a"), other: local, node: "node2"},
	} {
		var p planner
		for _, name := range []string{"node1", "node2"} {
			p.Objects.Nodes = append(p.Objects.Nodes,
				corev1.Node{ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{volume.TopologyKey: name}}})
		}
		p.PVs = make([]corev1.PersistentVolume, 2)
		ours, other := &p.PVs[0], &p.PVs[1]
		ours.Spec.PersistentVolumeSource, ours.Spec.NodeAffinity = test.ours, pvinfo.Affinity("node1")
		other.Spec.PersistentVolumeSource, other.Spec.NodeAffinity = test.other, pvinfo.Affinity(test.node)
		other.Name, other.Labels = "other", map[string]string{nfsSubdirRootLabel: test.chart}
		if err := p.checkSole(ours); (err != nil) != test.refused {
			t.Errorf("case %d: got %v", i, err)
		}
	}
}

func TestAnUndoLeavesAnotherPVsFilesAlone(t *testing.T) {
	inWorld(t, []string{"data"}, func(w *world) {
		w.must(w.run(w.request(nil, "data")))
		twin := likePV(find(w.read().pvs, "", "pvc-data-old"), "twin")
		reserve(twin, "someone")
		w.server.Put(twin)
		wantError(w.t, w.run(undo(w.request(nil, "data"))), "PV twin reaches the same files")
	})
}

func TestAnUndoToAHostPathNeedsTheNodeOfTheCopy(t *testing.T) {
	inWorld(t, []string{"data"}, func(w *world) {
		w.must(w.run(w.request(nil, "data")))
		o := w.read()
		kept, pv, pod := find(o.pvs, "", "pvc-data-old"), find(o.pvs, "", "pvc-data"), &o.pods[0]
		kept.Spec.PersistentVolumeSource = hostPath("/data")
		for node, want := range map[string]State{"node1": Planned, "node2": Refused} {
			pod.Spec.NodeName, pv.Spec.NodeAffinity = node, pvinfo.Affinity(node)
			w.server.Put(kept, pv, pod)
			for _, kind := range []func(*Request){func(r *Request) { undo(r) }, discarding} {
				w.calm = true
				step := w.plan(kind, "data")[0]
				if step.State != want || want == Refused && !strings.Contains(step.Reason, "is on node node1") {
					w.t.Errorf("on %s, %s is %s: %s", node, step.Action, step.State, step.Reason)
				}
			}
		}
	})
}

func TestACopierThatHasTheVolumeAloneGoesBeforeTheFence(t *testing.T) {
	inWorld(t, []string{"data"}, func(w *world) {
		w.copyError = "it broke off"
		r := w.request(func(_ int, do func() *http.Response) *http.Response {
			response, o := do(), w.read()
			if find(o.pods, v1alpha1.Namespace, "copy-data") != nil &&
				find(o.pvs, "", "pvc-data").Spec.ClaimRef.UID == "data" {
				w.t.Error("the app may have its volume while the copier does")
			}
			return response
		}, "data")
		r.Node = "node2"
		wantError(w.t, w.run(r), w.copyError)
		w.wantRunningOn(otherDriver)
	})
}

// runOf is a command's work on the claim data as it is now.
func (w *world) runOf(node string) (*run, *entry) {
	e := &entry{
		Claim: volume.Claim{Namespace: "shop", Name: "data"}, ClaimUID: "data", Old: find(w.read().pvs, "", "pvc-data"),
	}
	return &run{
		Request: w.request(nil, "data"), record: record{Action: Copy, Node: node, Entries: []*entry{e}},
		seen: map[string]*corev1.Pod{},
	}, e
}

func TestADiskWithNoAttacherMustBeUnstagedBeforeAnotherNodeGetsIt(t *testing.T) {
	inWorld(t, []string{"data"}, func(w *world) {
		r, e := w.runOf("node2")
		ctx := context.Background()
		_, err := r.placedPods(ctx)
		w.must(err)
		e.Old.Finalizers, w.mounts = nil, nil
		reserve(e.Old, e.fenceClaim())
		w.server.Put(e.Old)
		w.calm, w.staged = true, func(node string) bool { return node == "node1" }
		wantError(w.t, r.checkUnused(ctx), "not unmounted PV pvc-data on node node1")
		w.must(r.checkCopierUnstaged(ctx, e))
		w.staged = func(node string) bool { return node == "node2" }
		w.must(r.checkUnused(ctx))
		wantError(w.t, r.checkCopierUnstaged(ctx, e), "not unmounted PV pvc-data on node node2")
	})
}

func TestANodeThatOnlyHasTheVolumeAttachedMustAnswer(t *testing.T) {
	inWorld(t, []string{"data"}, func(w *world) {
		r, e := w.runOf("node1")
		w.calm, w.mounts, w.lost = true, nil, "node2"
		w.must(r.checkUnused(context.Background()))
		attachment := &storagev1.VolumeAttachment{ObjectMeta: metav1.ObjectMeta{Name: "cut-off"}}
		attachment.Spec.NodeName, attachment.Spec.Source.PersistentVolumeName = "node2", &e.Old.Name
		_, err := w.kube.StorageV1().VolumeAttachments().Create(w.t.Context(), attachment, metav1.CreateOptions{})
		w.must(err)
		w.calm = true
		wantError(w.t, r.checkUnused(context.Background()), nodeexec.ErrNoDriver.Error())
	})
}

func TestTheAppComesBackThoughADeviceStaysStaged(t *testing.T) {
	inWorld(t, []string{"data"}, func(w *world) {
		o := w.read()
		situation{pv: &o.pvs[0], claim: &o.claims[0]}.raw()
		w.server.Put(&o.pvs[0], &o.claims[0])
		w.staged = func(string) bool { return true }
		wantError(w.t, w.run(w.request(nil, "data")), "remove that folder")
		w.wantRunningOn(otherDriver)

		w.staged = nil
		w.must(w.run(w.request(nil, "data")))
		w.staged = func(string) bool { return true }
		wantError(w.t, w.run(undo(w.request(nil, "data"))), "remove that folder")
		w.wantRunningOn(volume.DriverName)
	})
}

func TestADeviceIsNeverStagedUnderTwoNames(t *testing.T) {
	inWorld(t, []string{"data"}, func(w *world) {
		r, e := w.runOf("node1") // the app's own, where files would share a mount
		e.Old.Spec.VolumeMode, e.Kept, w.mounts = new(corev1.PersistentVolumeBlock), "pvc-data-old", nil
		reserve(e.Old, e.fenceClaim())
		w.server.Put(e.Old)
		w.calm, w.staged = true, func(string) bool { return true }
		wantError(w.t, r.checkUnused(context.Background()), "not let go of PV pvc-data on node node1")
		wantError(w.t, r.checkCopierUnstaged(context.Background(), e), "not let go of PV pvc-data-old on node node1")
	})
}

func TestAnUndoThatDoesNotFitLeavesTheOldVolumeWhole(t *testing.T) {
	inWorld(t, []string{"data"}, func(w *world) {
		w.must(w.run(w.request(nil, "data")))
		w.checkError = "it does not fit"
		wantError(w.t, w.run(undo(w.request(nil, "data"))), w.checkError)
		r := w.request(nil, "data")
		discarding(r)
		w.mayLose = true
		w.must(w.run(r))
		w.wantRunningOn(otherDriver)
	})
}

func TestAnOldVolumeThatIsWrittenToAfterThePlanIsNotTakenAsItIs(t *testing.T) {
	inWorld(t, []string{"data"}, func(w *world) {
		w.must(w.run(w.request(nil, "data")))
		r := w.request(nil, "data")
		discarding(r)
		wantError(w.t, w.during(r, "preparing", func() {
			w.must(r.API.Volumes().Annotate(context.Background(), "pvc-data-old",
				v1alpha1.OverwrittenAnnotation, "true"))
		}), "no longer whole")
		w.wantRunningOn(volume.DriverName)
	})
}

func TestARerunWaitsForTheReplicaBefore(t *testing.T) {
	inWorld(t, []string{"data"}, func(w *world) {
		w.addClaim("earlier")
		w.settle()
		switched := find(w.read().pvs, "", "pvc-earlier")
		switched.Spec.CSI.Driver = volume.DriverName
		w.server.Put(switched)
		pod := w.app.DeepCopy()
		pod.Name, pod.UID, pod.Spec.Volumes = "db-1", "db-1", []corev1.Volume{claimVolume("earlier")}
		pod.Status.Phase = corev1.PodPending
		w.server.Put(pod)
		wantError(w.t, w.run(w.request(nil, "earlier", "data")), "pod db-1 is not ready")
		if w.evictions > 0 {
			w.t.Error("the next replica was stopped")
		}
		pod.Status = find(w.read().pods, "shop", "db-0").Status
		w.server.Put(pod)
		w.must(w.run(w.request(nil, "earlier", "data")))
		w.wantRunningOn(volume.DriverName)
	})
}

func TestASecondCommandLeavesTheFenceOfTheFirst(t *testing.T) {
	inWorld(t, []string{"data", "log"}, func(w *world) {
		second := w.request(nil, "log", "data") // so its journal has another name
		steps, err := second.Plan(context.Background())
		w.must(err)
		w.must(w.during(w.request(nil, "data"), "copying the rest", func() {
			wantError(w.t, second.Apply(context.Background(), steps[0], func(Progress) {}), "part of another copy")
		}))
		if pvinfo.ID(find(w.read().pvs, "", "pvc-data")) == "" {
			w.t.Error("the first command has not switched its claim")
		}
	})
}

func TestACopyFromNFSSubdirErasesNothingThatItKept(t *testing.T) {
	const provisioner = "k8s-sigs.io/nfs-subdir-external-provisioner"
	for _, test := range []struct {
		old, ours map[string]string
		want      corev1.PersistentVolumeReclaimPolicy
	}{
		{want: retain},
		{old: map[string]string{"onDelete": "retain"}, want: retain},
		{old: map[string]string{"archiveOnDelete": "false"}, want: erase},
		{ours: map[string]string{"archiveOnDelete": "true"}, want: erase},
	} {
		inWorld(t, []string{"data"}, func(w *world) {
			pv := find(w.read().pvs, "", "pvc-data")
			pv.Spec.PersistentVolumeSource = nfs("s", "/export/shop-data-pvc-data")
			pv.Annotations[provisionedBy] = provisioner
			w.server.Put(pv, &storagev1.StorageClass{
				ObjectMeta: metav1.ObjectMeta{Name: "other"}, Provisioner: provisioner, Parameters: test.old,
			}, &storagev1.StorageClass{
				ObjectMeta: metav1.ObjectMeta{Name: "ours"}, Provisioner: volume.DriverName, Parameters: test.ours,
			})
			w.calm = true
			step := w.plan(func(*Request) {}, "data")[0]
			r, e := &run{Request: w.request(nil, "data"), record: step.record}, step.record.Entries[0]
			e.Target = pv.Name
			w.must(r.planNew(context.Background(), e))
			got := e.New.Spec.PersistentVolumeReclaimPolicy
			if got != test.want || step.Volumes[0].Retains != (got == retain) {
				w.t.Errorf("%v: got %s and %+v", test, got, step.Volumes[0])
			}
		})
	}
}
