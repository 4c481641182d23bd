package follow

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/backend/builtin"
	"github.com/localpath-csi/localpath-csi/pkg/config"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/node/history"
	"github.com/localpath-csi/localpath-csi/pkg/node/snapshot"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/kubetest"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

const mebibyte = 1 << 20

func TestMain(m *testing.M) {
	_ = os.Setenv("GORACE", "atexit_sleep_ms=0") // else each worker takes a second to end
	os.Exit(m.Run())
}

// world is a cluster with one claim. The test plays the controller and the agents of moves.
type world struct {
	t     *testing.T
	api   *kubetest.Server
	nodes sync.Map
	pv    *corev1.PersistentVolume
	moves int
	// onCall may fail a call between nodes, before it is made and after.
	onCall atomic.Pointer[func(method string) error]
}

// node has a real engine, router and history.
type node struct {
	*Service
	w       *world
	name    string
	disk    *testenv.Filesystem
	state   string
	history *history.Service
	stop    func()

	mu      sync.RWMutex
	running context.Context // nil while it is stopped
	calls   sync.WaitGroup
}

var theClaim = volume.Claim{Namespace: "shop", Name: "data"}

func newWorld(t *testing.T) *world {
	return &world{t: t, api: kubetest.NewServer(t,
		&corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: metav1.NamespaceSystem, UID: "cluster"}},
		&corev1.PersistentVolumeClaim{
			ObjectMeta: metav1.ObjectMeta{Namespace: theClaim.Namespace, Name: theClaim.Name, UID: "claim"},
			Spec:       corev1.PersistentVolumeClaimSpec{VolumeName: "pvc-claim"},
		})}
}

func (w *world) addNode(name string) *node {
	n := &node{w: w, name: name, disk: testenv.NewFilesystem(w.t, "ext4", 128*mebibyte), state: testenv.TempDir(w.t)}
	n.stop = func() {}
	w.t.Cleanup(func() { n.stop() })
	n.restart()
	w.nodes.Store(name, n)
	return n
}

func (n *node) restart() {
	n.stop()
	t, client := n.w.t, n.w.api.Client
	disks, err := config.Everywhere([]string{n.disk.Path + "/disk"})
	testenv.Must(t, err)
	e, err := engine.Open(engine.Options{
		Node: n.name, Backends: builtin.All(), Config: disks, StateDir: n.state, StateDirIsDefault: true,
		Command: func(args ...string) string { return strings.Join(args, " ") },
	})
	testenv.Must(t, err)
	ctx, cancel := context.WithCancel(context.Background())
	n.mu.Lock()
	defer n.mu.Unlock()
	n.history = history.New(client, n.name, v1alpha1.Namespace, "/")
	n.history.Engine, n.history.Watches, n.running = e, noWatches{}, ctx
	n.Service = New(Options{
		Node: n.name, Engine: e, Client: client, Peers: link{n}, Sidecar: "pod-" + n.name,
		WhileIdle: n.history.WhileIdle,
	})
	n.calls.Go(func() { n.Run(ctx) })
	n.calls.Go(func() { client.Moves().Follow(ctx, kube.OnEach(n.MoveChanged)) })
	n.calls.Go(func() { snapshot.Router{Client: client, Engine: e, Node: n.name, Sidecar: n.Sidecar}.Run(ctx) })
	n.stop = sync.OnceFunc(func() {
		cancel()
		n.mu.Lock()
		n.running = nil
		n.mu.Unlock()
		n.calls.Wait()
		e.Close()
	})
}

// link is the Peers of one node.
type link struct{ from *node }

func (l link) call(to, method string, f *nodeapi.Follower, call func(context.Context, *node) error) error {
	found, _ := l.from.w.nodes.Load(to)
	n, _ := found.(*node)
	if f != nil {
		text, _ := json.Marshal(f)
		*f = nodeapi.Follower{}
		_ = json.Unmarshal(text, f)
	}
	hook := func(string) error { return nil }
	if set := l.from.w.onCall.Load(); set != nil {
		hook = *set
	}
	if err := hook(method); err != nil {
		return err
	}
	n.mu.RLock()
	defer n.mu.RUnlock()
	if n.running == nil {
		return volume.ErrOffline
	}
	if err := call(n.running, n); err != nil {
		return err
	}
	return hook(method + " answered")
}

func (l link) Expect(_ context.Context, to string, f nodeapi.Follower) error {
	return l.call(to, "Expect", &f, func(ctx context.Context, n *node) error { return n.Expect(ctx, l.from.name, f) })
}

func (l link) Receive(_ context.Context, to string, f nodeapi.Follower) (io.ReadWriteCloser, error) {
	near, far := net.Pipe()
	err := l.call(to, "Receive", &f, func(ctx context.Context, n *node) error {
		receive, err := n.Receive(ctx, l.from.name, f)
		if err == nil {
			n.calls.Go(func() { _ = receive(ctx, far) })
		}
		return err
	})
	if err != nil {
		_ = near.Close()
	}
	return near, err
}

func (l link) Keep(_ context.Context, to string, f nodeapi.Follower) (kept nodeapi.Kept, _ error) {
	err := l.call(to, "Keep", &f, func(ctx context.Context, n *node) (err error) {
		kept, err = n.Keep(ctx, l.from.name, f)
		return err
	})
	return kept, err
}

func (l link) InUse(_ context.Context, to string, id volume.ID) (inUse bool, _ error) {
	err := l.call(to, "InUse", nil, func(_ context.Context, n *node) error { inUse = n.InUse(id); return nil })
	return inUse, err
}

func (link) NodeName(_ context.Context, value string) (string, error) { return value, nil }

// create makes the claim's volume.
func (n *node) create(block bool) engine.Volume {
	t := n.w.t
	class, err := volume.ParseClass(nil)
	if block {
		class, err = volume.ParseClass(map[string]string{"sizeLimit": "hard"})
	}
	testenv.Must(t, err)
	class, err = class.WithAccess(block, "")
	testenv.Must(t, err)
	class.Claim = theClaim
	v, err := n.Engine.Create(t.Context(),
		engine.Request{Name: "pvc-claim", Class: class, Size: engine.SizeRange{Required: 4 * mebibyte}})
	testenv.Must(t, err)
	n.w.pv = &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: v.Name}}
	n.w.pv.Spec.ClaimRef = new(kube.ClaimRef(theClaim.Namespace, theClaim.Name, "claim"))
	n.bind(v.ID)
	return v
}

func (n *node) bind(id volume.ID) {
	n.w.pv.Spec.CSI = &corev1.CSIPersistentVolumeSource{Driver: volume.DriverName, VolumeHandle: string(id)}
	n.w.pv.Spec.NodeAffinity = pvinfo.Affinity(n.name)
	n.w.api.Put(n.w.pv)
}

func dataPath(v engine.Volume) string {
	if v.Block {
		return v.HostPath()
	}
	return v.HostPath() + "/file"
}

func write(t *testing.T, v engine.Volume, text string) {
	file, err := os.OpenFile(dataPath(v), os.O_WRONLY|os.O_CREATE, 0o644)
	testenv.Must(t, err)
	_, err = file.WriteString(text)
	testenv.Must(t, errors.Join(err, file.Close()))
}

func wantData(t *testing.T, v engine.Volume, text string) {
	t.Helper()
	if data, err := os.ReadFile(dataPath(v)); err != nil || !strings.HasPrefix(string(data), text) {
		t.Fatalf("%s holds %.20q (%v), want %.20q", v.ID, data, err, text)
	}
}

// takeSnapshot makes a VolumeSnapshot, as the sidecars would.
func (n *node) takeSnapshot(v engine.Volume, name string) {
	t := n.w.t
	made, err := n.Engine.CreateSnapshot(t.Context(), "snapshot-"+name, v.ID, volume.SnapshotClass{})
	testenv.Must(t, err)
	n.w.api.Put(&snapshotv1.VolumeSnapshotContent{
		ObjectMeta: metav1.ObjectMeta{Name: name, UID: types.UID(name)},
		Spec: snapshotv1.VolumeSnapshotContentSpec{
			Driver: volume.DriverName, DeletionPolicy: snapshotv1.VolumeSnapshotContentDelete,
			VolumeSnapshotRef: corev1.ObjectReference{Namespace: "shop", Name: name, UID: types.UID(name)},
		},
		Status: &snapshotv1.VolumeSnapshotContentStatus{SnapshotHandle: new(string(made.ID))},
	})
	n.w.eventually("its binding", func() bool { return n.InUse(made.ID) })
}

// snapshotOf gives the snapshot that a content names, which must be this node's.
func (n *node) snapshotOf(name string) engine.Volume {
	n.w.t.Helper()
	content := n.w.content(name)
	v, err := n.Engine.GetSnapshot(kube.StatusHandle(content))
	if err != nil || content.Labels[volume.TopologyKey] != n.name || content.Labels[kube.ManagedByLabel] != n.Sidecar {
		n.w.t.Fatalf("node %s has not got the content with the labels %v: %v", n.name, content.Labels, err)
	}
	return v
}

func (w *world) content(name string) *snapshotv1.VolumeSnapshotContent {
	content, err := w.api.Client.SnapshotContents().Get(w.t.Context(), name)
	testenv.Must(w.t, err)
	return content
}

func noProgress(nodeapi.Progress) {}

func (n *node) schedule(v engine.Volume) string {
	n.w.t.Helper()
	result, err := n.history.Capture(n.w.t.Context(),
		nodeapi.Capture{Keeping: volume.Snapshots, Volume: v.ID}, noProgress)
	testenv.Must(n.w.t, err)
	return result.Points[0].ID
}

func (n *node) wantRevert(v engine.Volume, point, text string) {
	n.w.t.Helper()
	_, err := n.history.Replace(n.w.t.Context(),
		nodeapi.Replace{Volumes: []nodeapi.Replacement{{Volume: v.ID, Snapshot: point}}}, noProgress)
	testenv.Must(n.w.t, err)
	wantData(n.w.t, v, text)
}

// inHistory lists the paths that match a pattern below the folder of all histories.
func (n *node) inHistory(pattern string) []string {
	found, _ := filepath.Glob(n.disk.Path + "/disk/.localpath/history/" + pattern)
	return found
}

func (w *world) eventually(what string, holds func() bool) {
	w.t.Helper()
	testenv.Eventually(w.t, func() error {
		if !holds() {
			return errors.New("waiting for " + what)
		}
		return nil
	})
}

// move is one that the test takes through its phases.
type move struct {
	v1alpha1.VolumeMove
	from, to     *node
	source, copy engine.Volume
}

func (w *world) planMove(from, to *node, v engine.Volume) *move {
	w.moves++
	m := &move{from: from, to: to, source: v}
	m.Name, m.UID, m.Spec.To, m.Status.From = strings.Repeat("m", w.moves), "uid", to.name, from.name
	m.Status.Volumes = []v1alpha1.MoveVolume{{PV: v.Name, Source: v.ID, Claim: theClaim}}
	return m
}

func (w *world) startMove(from, to *node, v engine.Volume) *move {
	m := w.planMove(from, to, v)
	var err error
	m.copy, err = to.Engine.CreateIncoming(w.t.Context(),
		engine.IncomingRequest{Move: m.Key(m.Status.Volumes[0]), Source: v.Volume})
	testenv.Must(w.t, err)
	m.enter(v1alpha1.MoveCopying)
	return m
}

func (m *move) enter(phase v1alpha1.MovePhase) {
	m.Status.Enter(phase)
	m.from.w.api.Put(&m.VolumeMove)
}

func (m *move) commit() {
	w := m.from.w
	w.eventually("the note", func() bool { return len(m.from.inHistory(string(m.source.ID)+"/leaving")) == 1 })
	m.enter(v1alpha1.MoveStopping)
	testenv.Eventually(w.t, func() error { return m.from.Engine.Fence(m.source.ID) })
	near, far := net.Pipe()
	var sending sync.WaitGroup
	sending.Go(func() { _ = m.from.Engine.SendMove(w.t.Context(), m.source.ID, near, engine.MoveWatcher{}) })
	err := m.to.Engine.Receive(w.t.Context(), m.copy.ID, far)
	sending.Wait()
	testenv.Must(w.t, errors.Join(err, m.to.Engine.Activate(m.copy.ID)))
	pvinfo.MarkSuccessor(w.pv, m.source.ID)
	m.to.bind(m.copy.ID)
	m.Status.Volumes[0].Copy.ID = m.copy.ID
	m.enter(v1alpha1.MoveCommitted)
}

// end also purges the spare at once, as on a full disk.
func (m *move) end() {
	w := m.from.w
	testenv.Eventually(w.t, func() error { return m.from.Engine.TrashAsSpare(m.source.ID) })
	testenv.Eventually(w.t, func() error { return m.from.Engine.Purge(m.source.ID) })
	w.eventually("the purge", func() bool { return m.from.Engine.Disks()[0].Purges == 0 })
	m.enter(v1alpha1.MoveEnded)
}

func (m *move) awaitFollowed() {
	m.from.w.t.Helper()
	m.from.w.eventually("the old node to have nothing left", func() bool {
		return len(m.from.inHistory(string(m.source.ID)))+len(m.from.Engine.Snapshots()) == 0 &&
			m.from.Pending(m.source.ID) == 0
	})
}

type noWatches struct{}

func (noWatches) PendingClaim(volume.Claim) *corev1.PersistentVolumeClaim { return nil }
func (noWatches) Class(string) (*storagev1.StorageClass, bool)            { return nil, true }
