//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

func TestExplainHealthyClaim(t *testing.T) {
	s := parallel(t)
	admin, tenant := asAdmin(t, s), asTenant(t, s)
	volume := fill(s, "data", s.SharedNodes(1)[0])

	for _, target := range []string{"data", "pod/data", "pv/" + volume.PV.Name} {
		var got explanation
		s.Must(admin.decode(&got, "explain", target))
		equal(t, "findings and gaps", len(got.Findings)+len(got.Unchecked), 0)
		equal(t, "the chain", fmt.Sprint(got.Volumes),
			fmt.Sprintf("[{data %s %s %s %s [{data [/data]}]}]", volume.PV.Name, volume.Node.Name, harness.DefaultDisk,
				volume.Path))
	}
	contains(t, "the chain", admin.run("explain", "pvc/data"), "Path   "+volume.Path)

	text := tenant.run("explain", "data")
	contains(t, "a tenant's chain", text, "Node   "+volume.Node.Name)
	contains(t, "a tenant's chain", text, "Not checked: PVs (not allowed)")
	admin.refuses(`no claim "nosuch"`, "explain", "nosuch")
	admin.refuses("cannot explain", "explain", "node/x")
}

func TestExplainClaimAndItsClass(t *testing.T) {
	s := parallel(t)
	admin, tenant := asAdmin(t, s), asTenant(t, s)
	s.CreateClaim("unused")
	s.CreateClaim("misspelt", harness.Class("locapath"))
	s.CreateClaim("classless", func(claim *corev1.PersistentVolumeClaim) { claim.Spec.StorageClassName = nil })
	s.CreateClaim("bad", harness.Class(s.CreateClass(harness.Parameters(map[string]string{"moed": "0770"}))))
	s.CreatePod("bad", harness.Mount("bad"))

	for _, user := range []asker{admin, tenant} {
		user.explains("unused", "NoPod", "No pod uses claim unused")
		user.explains("misspelt", "ClassMissing", "locapath", "such as localpath")
		user.explains("bad", "BadClass", `"moed"`)
		user.explains("classless", "NoDefaultClass")
	}
	admin.follow(admin.explains("classless", "NoDefaultClass"))
	admin.explains("classless", "NoPod")
}

func TestExplainNoRoom(t *testing.T) {
	s := parallel(t)
	admin, node := asAdmin(t, s), s.SharedNodes(1)[0]
	s.CreateClaim("huge", harness.Class(harness.SizedClass), harness.Size("1Pi"))
	s.CreatePod("app", harness.Mount("huge"), harness.On(node))
	immediate := s.CreateClass(harness.Parameters(map[string]string{"sizeLimit": "hard"}),
		func(class *storagev1.StorageClass) {
			class.VolumeBindingMode = new(storagev1.VolumeBindingImmediate)
		})
	s.CreateClaim("immediate", harness.Class(immediate), harness.Size("1Pi"))

	admin.explains("huge", "NoRoom", "1Pi", node.Name+": has room for")
	admin.explains("pod/app", "NoRoom", "claim huge")
	admin.with("--node-timeout=10s").explains("immediate", "NoRoom",
		node.Name+": disk "+harness.DefaultDisk+" has room for")
	asTenant(t, s).explains("huge", "NoRoom", "enough free storage")
}

func TestExplainSource(t *testing.T) {
	s := parallel(t)
	admin := asAdmin(t, s)
	from := func(group *string, kind, name string) harness.ClaimOption {
		return func(claim *corev1.PersistentVolumeClaim) {
			claim.Spec.DataSource = &corev1.TypedLocalObjectReference{APIGroup: group, Kind: kind, Name: name}
		}
	}
	s.CreateClaim("clone", from(nil, "PersistentVolumeClaim", "original"))
	s.CreateClaim("restored", from(new("snapshot.storage.k8s.io"), "VolumeSnapshot", "nightly"))

	admin.explains("restored", "SourceMissing", "snapshot nightly")
	admin.explains("clone", "SourceMissing", "claim original")
	s.CreateClaim("original")
	admin.explains("clone", "SourceNotReady", "claim original, which is Pending")
}

// createHostPathPV makes a PV that would match a NewClaim of its class. Nothing ever mounts it.
func createHostPathPV(s *harness.Scenario, name, class, path string, change func(*corev1.PersistentVolume)) string {
	claim := harness.NewClaim("").Spec
	pv := &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: s.Namespace + "-" + name, Labels: map[string]string{"set": s.Namespace}},
		Spec: corev1.PersistentVolumeSpec{
			StorageClassName: class, Capacity: claim.Resources.Requests, AccessModes: claim.AccessModes,
			PersistentVolumeSource: corev1.PersistentVolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: path}},
		},
	}
	change(pv)
	_, err := s.Client.CoreV1().PersistentVolumes().Create(s.Ctx, pv, metav1.CreateOptions{})
	s.Must(err)
	s.Cleanup(func() { kubectl(s, "delete", "pv", pv.Name, "--ignore-not-found", "--wait=false") })
	return pv.Name
}

func TestExplainStaticClaim(t *testing.T) {
	s := parallel(t)
	admin := asAdmin(t, s)
	class := s.CreateClass(func(class *storagev1.StorageClass) { class.Provisioner = "kubernetes.io/no-provisioner" })
	type pv = corev1.PersistentVolume
	var want []string
	for _, c := range []struct {
		name, why string
		change    func(*pv)
	}{
		{"small", "is too small (1Mi, not 16Mi)", func(pv *pv) {
			pv.Spec.Capacity = harness.NewClaim("", harness.Size("1Mi")).Spec.Resources.Requests
		}},
		{"access", "lacks the access mode ReadWriteOnce", func(pv *pv) {
			pv.Spec.AccessModes[0] = corev1.ReadOnlyMany
		}},
		{"class", `has class "other"`, func(pv *pv) { pv.Spec.StorageClassName = "other" }},
		{"block", "has volumeMode Block, not Filesystem", func(pv *pv) {
			pv.Spec.VolumeMode = new(corev1.PersistentVolumeBlock)
		}},
		{"label", "misses the selector set=" + s.Namespace, func(pv *pv) { pv.Labels = nil }},
		{"reserved", "is reserved for claim nowhere/other", func(pv *pv) {
			pv.Spec.ClaimRef = &corev1.ObjectReference{Namespace: "nowhere", Name: "other"}
		}},
		{"released", "is Released", func(pv *pv) {
			pv.Spec.ClaimRef = &corev1.ObjectReference{Namespace: "nowhere", Name: "old", UID: "1"}
		}},
	} {
		want = append(want,
			"PV "+createHostPathPV(s, c.name, class, "/srv/"+s.Namespace+"/"+c.name, c.change)+" "+c.why)
	}
	s.CreateClaim("data", harness.Class(class), func(claim *corev1.PersistentVolumeClaim) {
		claim.Spec.Selector = &metav1.LabelSelector{MatchLabels: map[string]string{"set": s.Namespace}}
	})
	s.CreateClaim("named", harness.Class(class), harness.VolumeName(s.Namespace+"-small"))
	s.CreateClaim("unknown", harness.Class(class), harness.VolumeName("nosuch"))

	for _, detail := range admin.explains("data", "NoMatchingPV", want...).Details {
		if strings.HasPrefix(detail, "PV "+s.Namespace) && strings.Contains(detail, ";") {
			t.Errorf("%q gives two reasons, and the PV has one fault", detail)
		}
	}
	admin.explains("named", "NoMatchingPV", want[0])
	admin.explains("unknown", "PVMissing", "nosuch")
	asTenant(t, s).explains("named", "NoMatchingPV", "too small")

	createHostPathPV(s, "fits", class, "/srv/"+s.Namespace+"/fits", func(*pv) {})
	admin.explains("data", "NoPod")
}

func TestExplainQuota(t *testing.T) {
	s := parallel(t)
	admin := asAdmin(t, s)
	const limit = "localpath.storageclass.storage.k8s.io/requests.storage"
	createQuota(s, s.Namespace, map[corev1.ResourceName]string{limit: "1Gi"})
	pod := harness.NewPod("db")
	_, err := s.Client.AppsV1().StatefulSets(s.Namespace).Create(s.Ctx, &appsv1.StatefulSet{
		ObjectMeta: metav1.ObjectMeta{Name: "db"},
		Spec: appsv1.StatefulSetSpec{
			Selector: &metav1.LabelSelector{MatchLabels: pod.Labels},
			Template: corev1.PodTemplateSpec{
				ObjectMeta: metav1.ObjectMeta{Labels: pod.Labels}, Spec: pod.Spec,
			},
			VolumeClaimTemplates: []corev1.PersistentVolumeClaim{*harness.NewClaim("data", harness.Size("2Gi"))},
		},
	}, metav1.CreateOptions{})
	s.Must(err)

	for _, target := range []string{"statefulset/db", "pod/db-0", "data-db-0"} {
		admin.explains(target, "QuotaExceeded", "data-db-0", "2Gi", limit+" to 1Gi")
	}
	asTenant(t, s).explains("statefulset/db", "QuotaExceeded", "data-db-0")
	admin.explains("applied-by-hand", "ClaimMissing", "ResourceQuota", limit)
}

func TestExplainDeletedClaimThatAPodUses(t *testing.T) {
	s := parallel(t)
	admin := asAdmin(t, s)
	volume := fill(s, "data", s.SharedNodes(1)[0])
	kubectl(s, "--namespace", s.Namespace, "delete", "pvc", "data", "--wait=false")

	admin.explains("pv/"+volume.PV.Name, "ClaimInUse", "pod data")
	admin.follow(asTenant(t, s).explains("data", "ClaimInUse", "pod data"))
	s.WaitErased(volume)
}
