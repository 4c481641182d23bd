package guard

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/disk"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/node/lookup"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/kubetest"
)

var shopData = volume.Claim{Namespace: "shop", Name: "data"}

// fleet is a cluster whose nodes hear of each other at once.
type fleet struct {
	t        *testing.T
	api      *http.ServeMux
	members  map[string]*member
	claim    corev1.PersistentVolumeClaim
	now      time.Time
	requests int
}

// member is a node with one disk, and its driver's pod.
type member struct {
	status   v1alpha1.LocalPathNode
	node     corev1.Node
	pod      corev1.Pod
	disk     engine.Disk
	volumes  []engine.Volume
	peers    disk.Peers
	joined   bool
	reporter *reporter // nil until its driver starts
}

func (m *member) NewVolumes() []engine.Volume { return nil }
func (m *member) SetMembership(string) error  { return nil }
func (m *member) Disks() []engine.Disk        { return []engine.Disk{m.disk} }
func (m *member) ShareDisks() []engine.Disk   { return nil }
func (m *member) Unread() []volume.DiskID     { return nil }
func (m *member) Joining() bool               { return !m.joined }
func (m *member) Joined() error               { m.joined = true; return nil }

func (m *member) FormerPeers(cluster string) []volume.DiskID {
	if m.peers.Cluster == cluster {
		return nil
	}
	return m.peers.Disks
}

func (m *member) SetPeers(_ volume.DiskID, peers disk.Peers) error {
	m.peers = peers
	return nil
}

func (m *member) List() []engine.Volume {
	if m.disk.Offline != nil {
		return nil
	}
	return m.volumes
}

func (m *member) withData() *member {
	v := &volume.Volume{ID: volume.NewID(m.disk.ID, "pvc-1"), Name: "pvc-1", Path: "pvc-1_shop_data", Claim: shopData}
	m.volumes, m.disk.Volumes = []engine.Volume{{Volume: v}}, 1
	return m
}

func (m *member) hasServed() {
	m.joined, m.status.Status.KeptData = true, &report{}
}

func (m *member) setReady(status corev1.ConditionStatus) {
	m.node.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: status}}
}

func newFleet(t *testing.T) *fleet {
	f := &fleet{t: t, api: http.NewServeMux(), members: map[string]*member{}, now: time.Now()}
	f.api.Handle("GET /api/v1/namespaces/shop/persistentvolumeclaims/{name}", kubetest.Object(&f.claim))
	system := corev1.Namespace{ObjectMeta: metav1.ObjectMeta{UID: types.UID(volume.NewDiskID())}}
	f.api.Handle("GET /api/v1/namespaces/kube-system", kubetest.Object(&system))
	f.api.HandleFunc("GET /api/v1/nodes/{name}", func(w http.ResponseWriter, r *http.Request) {
		if m := f.members[r.PathValue("name")]; m != nil {
			kubetest.Object(&m.node)(w, r)
		} else {
			http.NotFound(w, r)
		}
	})
	return f
}

func (f *fleet) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	f.requests++
	f.api.ServeHTTP(w, r)
}

func (f *fleet) add(name string) *member {
	m := &member{disk: engine.Disk{ID: volume.NewDiskID(), Path: "/disk"}}
	m.pod.Name, m.pod.Spec.NodeName, m.status.Name, f.members[name] = name, name, name, m
	return m
}

func (f *fleet) start(name string) {
	publish := func(change func(*v1alpha1.LocalPathNodeStatus)) { change(&f.members[name].status.Status) }
	guard := New(lookup.Cluster{Client: kubetest.Client(f.t, f), Node: name}, "system", publish)
	noPVs := func() map[volume.ID]bool { return map[volume.ID]bool{} }
	f.members[name].reporter = &reporter{Guard: guard, engine: f.members[name], withPVs: noPVs}
	f.pass(time.Second)
}

func (f *fleet) pass(span time.Duration) {
	f.now = f.now.Add(span)
	for range 3 {
		for _, m := range f.members {
			var pods []*corev1.Pod
			var nodes []*v1alpha1.LocalPathNode
			for _, other := range f.members {
				pods, nodes = append(pods, &other.pod), append(nodes, &other.status)
			}
			if m.reporter != nil {
				m.reporter.podsListed(pods)
				m.reporter.nodesListed(nodes)
				m.reporter.poll(f.t.Context(), f.now)
			}
		}
	}
}

// want checks node a's answer for a claim. With no words it must pass.
func (f *fleet) want(claim string, words ...string) {
	f.t.Helper()
	err := f.members["a"].reporter.CheckNewClaim(f.t.Context(), volume.Claim{Namespace: "shop", Name: claim})
	if (err == nil) != (len(words) == 0) {
		f.t.Fatalf("claim %s: got %v, want %q", claim, err, words)
	}
	for _, word := range words {
		if !strings.Contains(fmt.Sprint(err), word) {
			f.t.Fatalf("claim %s: got %v, want %q", claim, err, word)
		}
	}
}

func TestANewClusterWaitsForADriverThatStartsLater(t *testing.T) {
	f := newFleet(t)
	f.add("a")
	f.add("b").withData().setReady(corev1.ConditionFalse)
	f.start("a")
	f.want("data", "driver of node b", volume.StartEmpty)
	f.start("b")
	f.want("data", "node b has the data", "recover data -n shop")
	f.requests = 0
	if f.want("other"); f.requests > 0 {
		t.Errorf("an ordinary claim cost %d requests", f.requests)
	}
	f.claim.Annotations = map[string]string{volume.StartEmpty: "true"}
	f.want("data")
}

func TestANewClusterWaitsForTheDisksOfTheLastOne(t *testing.T) {
	old := newFleet(t)
	a, b := old.add("a"), old.add("b").withData()
	old.start("a")
	old.start("b")

	f := newFleet(t)
	f.add("a").peers = a.peers
	f.start("a")
	f.want("data", "disk "+string(b.disk.ID))
	f.add("b").disk = b.disk
	f.members["b"].withData()
	f.start("b")
	f.want("data", "node b has the data")
	f.want("other")

	f = newFleet(t)
	f.add("a").peers = a.peers
	f.start("a")
	f.pass(joinTimeout)
	f.want("data")
}

func TestANewControlPlaneWaitsWithTheWorkersForTheirDisks(t *testing.T) {
	old := newFleet(t)
	b, c := old.add("b"), old.add("c").withData()
	old.start("b")
	old.start("c")
	for _, arrives := range []bool{true, false} {
		f := newFleet(t)
		f.add("a")
		f.start("a")
		f.want("data")
		f.add("b").peers = b.peers
		f.start("b")
		f.want("data", "disk "+string(c.disk.ID))
		if arrives {
			f.add("c").disk = c.disk
			f.members["c"].withData()
			f.start("c")
			f.want("data", "node c has the data")
		} else {
			f.members["b"].reporter = nil
			f.pass(joinTimeout)
		}
		f.want("other")
	}
}

func TestANewInstallationWaitsForADriverThatStartsLater(t *testing.T) {
	f := newFleet(t)
	f.add("a").joined, f.add("b").withData().joined = true, true
	f.start("a")
	f.want("data", "driver of node b")
	f.start("b")
	f.want("data", "node b has the data")
	f.want("other")
}

func TestANewClusterWaitsUntilADiskIsAccepted(t *testing.T) {
	f := newFleet(t)
	f.add("a")
	b := f.add("b").withData()
	b.disk.Offline = &disk.HeldError{Node: "a", Idle: true}
	f.start("a")
	f.start("b")
	f.pass(2 * joinTimeout)
	f.want("data", "disk /disk of node b to be accepted")
	b.disk.Offline = nil
	f.pass(time.Second)
	f.want("data", "node b has the data")
}

func TestASilentNodeHoldsUpNoOrdinaryCluster(t *testing.T) {
	for name, set := range map[string]func(f *fleet, a, silent *member){
		"a restart":  func(_ *fleet, a, _ *member) { a.hasServed() },
		"a new node": func(f *fleet, _, _ *member) { f.add("c").hasServed() },
		"a node that registers again, after another has gone": func(f *fleet, a, _ *member) {
			f.add("c").hasServed()
			f.start("c")
			a.peers = disk.Peers{Cluster: f.members["c"].peers.Cluster, Disks: []volume.DiskID{volume.NewDiskID()}}
		},
		"a clone": func(f *fleet, _, clone *member) {
			f.add("c").hasServed()
			clone.disk.Offline = &disk.HeldError{Node: "c", Idle: true}
			f.start("b")
		},
		"a first install, with a node down": func(_ *fleet, _, silent *member) {
			silent.setReady(corev1.ConditionUnknown)
		},
		"an upgrade": func(_ *fleet, _, silent *member) {
			silent.pod.Labels = map[string]string{"pod-template-generation": "2"}
			silent.node.Labels = map[string]string{volume.TopologyKey: "b"}
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFleet(t)
			set(f, f.add("a"), f.add("b"))
			f.start("a")
			f.want("data")
		})
	}
}

func TestAClaimWaitsForItsDataUntilItsNodeIsGoneForGood(t *testing.T) {
	f := newFleet(t)
	f.add("a")
	b := f.add("b").withData()
	f.start("a")
	f.start("b")
	for _, mishap := range []func(){
		func() { b.disk.Offline = volume.ErrOffline },
		func() { f.start("b") },
		func() { b.reporter, b.status.Status = nil, v1alpha1.LocalPathNodeStatus{} }, // its object is lost
		func() { b.setReady(corev1.ConditionUnknown) },
	} {
		mishap()
		f.pass(time.Hour)
		f.want("data", "node b has the data")
	}
	metav1.SetMetaDataAnnotation(&b.node.ObjectMeta, v1alpha1.ForgottenAnnotation, "now")
	f.want("data")
	delete(f.members, "b")
	f.want("data")
}

func TestAPopulatorWaitsWithTheClaimThatItFills(t *testing.T) {
	f := newFleet(t)
	f.add("a").withData()
	f.start("a")
	f.claim.Namespace, f.claim.Name = "shop", "prime-1"
	f.want("prime-1")
	f.claim.OwnerReferences = []metav1.OwnerReference{
		{Kind: "PersistentVolumeClaim", Name: "data", Controller: new(true)},
	}
	f.want("prime-1", "recover data -n shop")
}

func TestWhichVolumesAwaitTheirClaims(t *testing.T) {
	for name, c := range map[string]struct {
		path        string
		binding     *volume.Binding
		hasPV, want bool
	}{
		"lost":                   {"pvc-1_shop_data", nil, false, true},
		"bound":                  {"pvc-1_shop_data", &volume.Binding{ReclaimPolicy: "Retain"}, true, false},
		"deleted on purpose":     {"pvc-1_shop_data", &volume.Binding{Released: true}, false, false},
		"a pod's own":            {"pvc-1_shop_data", &volume.Binding{Ephemeral: true}, false, false},
		"stable, to be retained": {"shop/data", &volume.Binding{ReclaimPolicy: "Retain"}, true, true},
		"stable, to be deleted":  {"shop/data", &volume.Binding{ReclaimPolicy: "Delete"}, true, false},
		"stable, its PV deleted": {"shop/data", &volume.Binding{Released: true}, false, true},
	} {
		if awaitsClaim(&volume.Volume{Name: "pvc-1", Path: c.path, Claim: shopData, Binding: c.binding},
			c.hasPV) != c.want {
			t.Errorf("%s: want %v", name, c.want)
		}
	}
}

func TestACopyWaitsForTheEarlierDataOfItsUsersClaim(t *testing.T) {
	f := newFleet(t)
	standIn := corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{
		Namespace: v1alpha1.Namespace, Annotations: map[string]string{v1alpha1.StandsForAnnotation: "shop/data"},
	}}
	f.api.Handle("GET /api/v1/namespaces/"+v1alpha1.Namespace+"/persistentvolumeclaims/{name}",
		kubetest.Object(&standIn))
	f.add("a")
	f.add("b").withData()
	f.start("a")
	f.start("b")
	check := func() error {
		return f.members["a"].reporter.CheckNewClaim(t.Context(),
			volume.Claim{Namespace: v1alpha1.Namespace, Name: "shop.data"})
	}
	if err := check(); !strings.Contains(fmt.Sprint(err), "adopt --copy data -n shop --release") {
		t.Errorf("got %v", err)
	}
	f.claim.Annotations = map[string]string{volume.StartEmpty: "true"}
	if err := check(); err != nil {
		t.Error(err)
	}
}
