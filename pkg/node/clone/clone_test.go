package clone

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/noderpc"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/kube/peers"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/transfer"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/kubetest"
)

const id volume.ID = "0123456789abcdef-01234567-pv"

// world is a cluster in which claim shop/copy, on node "to", is to be a copy of something on node "from".
type world struct {
	request       request
	claim, source corev1.PersistentVolumeClaim
	pv            corev1.PersistentVolume
	snapshot      snapshotv1.VolumeSnapshot
	content       snapshotv1.VolumeSnapshotContent
	apiAway       bool

	nodes sync.Map
	asked atomic.Int64 // calls to the source's engine
}

func newWorld(snapshot bool) *world {
	w := &world{request: request{ID: id, Snapshot: snapshot, Claim: volume.Claim{Namespace: "shop", Name: "copy"}}}
	w.claim.Namespace, w.claim.Annotations = "shop", map[string]string{pvinfo.SelectedNode: "to"}
	w.claim.Spec.DataSourceRef = &corev1.TypedObjectReference{Kind: "PersistentVolumeClaim", Name: "source"}
	if snapshot {
		w.claim.Spec.DataSourceRef = &corev1.TypedObjectReference{
			APIGroup: new("snapshot.storage.k8s.io"), Kind: "VolumeSnapshot", Name: "source",
		}
	}
	w.source.UID, w.source.Spec.VolumeName = "claim", "pv"
	w.pv.Spec.ClaimRef, w.pv.Spec.NodeAffinity = &corev1.ObjectReference{UID: "claim"}, pvinfo.Affinity("from")
	w.pv.Spec.CSI = &corev1.CSIPersistentVolumeSource{Driver: volume.DriverName, VolumeHandle: string(id)}
	w.snapshot.UID = "snapshot"
	w.snapshot.Status = &snapshotv1.VolumeSnapshotStatus{BoundVolumeSnapshotContentName: new("content")}
	w.content.Labels = map[string]string{volume.TopologyKey: "from"}
	w.content.Spec.Driver, w.content.Spec.VolumeSnapshotRef.UID = volume.DriverName, "snapshot"
	w.content.Status = &snapshotv1.VolumeSnapshotContentStatus{SnapshotHandle: new(string(id))}
	return w
}

func (w *world) Find(_ context.Context, node string) (transfer.Peer, error) {
	found, _ := w.nodes.Load(node)
	if peer, ok := found.(transfer.Peer); ok {
		return peer, nil
	}
	return transfer.Peer{}, errors.New("no driver pod runs there")
}

func (w *world) Describe(source engine.Source) (engine.Volume, error) {
	w.asked.Add(1)
	return engine.Volume{Volume: &volume.Volume{ID: source.ID, Snapshot: source.Snapshot, Size: 9}, UsedBytes: 5}, nil
}

func (w *world) SendCopy(_ context.Context, source engine.Source, conn io.ReadWriteCloser) error {
	w.asked.Add(1)
	_, err := io.WriteString(conn, "data of "+string(source.ID))
	return err
}

// start runs both nodes on loopback, and gives the destination.
func (w *world) start(t *testing.T) (to Fetcher) {
	mux := http.NewServeMux()
	if w.apiAway {
		mux.HandleFunc("GET /", func(out http.ResponseWriter, _ *http.Request) {
			out.WriteHeader(http.StatusServiceUnavailable)
		})
	} else {
		mux.Handle("GET /api/v1/namespaces/shop/persistentvolumeclaims/copy", kubetest.Object(&w.claim))
		mux.Handle("GET /api/v1/namespaces/shop/persistentvolumeclaims/source", kubetest.Object(&w.source))
		mux.Handle("GET /api/v1/persistentvolumes/pv", kubetest.Object(&w.pv))
		mux.Handle("GET /apis/snapshot.storage.k8s.io/v1/namespaces/shop/volumesnapshots/source",
			kubetest.Object(&w.snapshot))
		mux.Handle("GET /apis/snapshot.storage.k8s.io/v1/volumesnapshotcontents/content", kubetest.Object(&w.content))
	}
	client := kubetest.Client(t, mux)
	for _, node := range []string{"from", "to"} {
		endpoint, err := transfer.New(node, w)
		listener, listenErr := net.Listen("tcp", "127.0.0.1:0")
		if err := errors.Join(err, listenErr); err != nil {
			t.Fatal(err)
		}
		var handlers noderpc.Handlers
		Handle(&handlers, client, w)
		server := handlers.NewServer(endpoint.ServerOptions()...)
		go server.Serve(listener) //nolint:errcheck // the callers notice
		t.Cleanup(server.Stop)
		w.nodes.Store(node, transfer.Peer{Address: listener.Addr().String(), Fingerprint: endpoint.Fingerprint()})
		to = Fetcher{Directory: peers.Directory{Client: client}, Endpoint: endpoint, Node: node}
	}
	return to
}

func (w *world) wantedSource() engine.Source {
	return engine.Source{ID: w.request.ID, Snapshot: w.request.Snapshot}
}

func TestWantedCopyIsServed(t *testing.T) {
	for _, snapshot := range []bool{false, true} {
		w := newWorld(snapshot)
		to := w.start(t)
		record, err := to.Describe(t.Context(), w.wantedSource(), w.request.Claim)
		if err != nil || record.ID != id || record.Snapshot != snapshot || record.Size != 9 || record.Used != 5 {
			t.Fatalf("got %+v, %v", record, err)
		}
		conn, err := to.Fetch(t.Context(), w.wantedSource(), w.request.Claim)
		if err != nil {
			t.Fatal(err)
		}
		if data, err := io.ReadAll(conn); string(data) != "data of "+string(id) {
			t.Errorf("got %q, %v", data, err)
		}
		_ = conn.Close()
	}
}

type variant struct {
	snapshot bool
	kind     volume.Kind
	change   func(*world)
}

// The caller is a real peer that skips its own check.
func TestUnwantedCopyIsRefused(t *testing.T) {
	for name, v := range map[string]variant{
		"no such claim":    {false, volume.ErrNotFound, func(w *world) { w.request.Claim.Namespace = "other" }},
		"a path as a name": {false, volume.ErrInvalid, func(w *world) { w.request.Claim.Name = "../x" }},
		"no claim":         {false, volume.ErrInvalid, func(w *world) { w.request.Claim = volume.Claim{} }},
		"no id":            {false, volume.ErrInvalid, func(w *world) { w.request.ID, w.pv.Spec.CSI = "", nil }},
		"a bound claim":    {false, volume.ErrRefused, func(w *world) { w.claim.Spec.VolumeName = "made" }},
		"another node's claim": {false, volume.ErrRefused, func(w *world) {
			w.claim.Annotations[pvinfo.SelectedNode] = "third"
		}},
		"no node's claim": {true, volume.ErrRefused, func(w *world) { w.claim.Annotations = nil }},
		"no source":       {false, volume.ErrRefused, func(w *world) { w.claim.Spec.DataSourceRef = nil }},
		"a source elsewhere": {false, volume.ErrRefused, func(w *world) {
			w.claim.Spec.DataSourceRef.Namespace = new("other")
		}},
		"a populator's source": {false, volume.ErrRefused, func(w *world) {
			w.claim.Spec.DataSourceRef.APIGroup = new("example.com")
		}},
		"a missing source": {true, volume.ErrNotFound, func(w *world) {
			w.claim.Spec.DataSourceRef.Name = "gone"
		}},
		"another volume":         {false, volume.ErrRefused, func(w *world) { w.request.ID += "2" }},
		"another snapshot":       {true, volume.ErrRefused, func(w *world) { w.request.ID += "2" }},
		"a volume as a snapshot": {false, volume.ErrRefused, func(w *world) { w.request.Snapshot = true }},
		"a snapshot as a volume": {true, volume.ErrRefused, func(w *world) { w.request.Snapshot = false }},
		"an unbound source":      {false, volume.ErrRefused, func(w *world) { w.source.Spec.VolumeName = "" }},
		"another claim's PV":     {false, volume.ErrRefused, func(w *world) { w.pv.Spec.ClaimRef.UID = "other" }},
		"nobody's PV":            {false, volume.ErrRefused, func(w *world) { w.pv.Spec.ClaimRef = nil }},
		"another driver's PV":    {false, volume.ErrRefused, func(w *world) { w.pv.Spec.CSI.Driver = "other" }},
		"an unbound snapshot": {true, volume.ErrRefused, func(w *world) {
			w.snapshot.Status.BoundVolumeSnapshotContentName = new("")
		}},
		"another's content": {true, volume.ErrRefused, func(w *world) {
			w.content.Spec.VolumeSnapshotRef.UID = "other"
		}},
		"a foreign content": {true, volume.ErrRefused, func(w *world) { w.content.Spec.Driver = "other" }},
		"no API server":     {false, volume.ErrOffline, func(w *world) { w.apiAway = true }},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(v.snapshot)
			v.change(w)
			to := w.start(t)
			from := peers.Target(to.Endpoint, "from")
			_, described := noderpc.DescribeSource.Call(t.Context(), from, w.request)
			_, sent := noderpc.SendCopy.Open(t.Context(), from, w.request)
			for kind, err := range map[string]error{"describing": described, "sending": sent} {
				if !errors.Is(err, v.kind) || !strings.HasPrefix(err.Error(), "node from: ") || w.asked.Load() > 0 {
					t.Errorf("%s gave %v after %d calls to the engine, want %q", kind, err, w.asked.Load(), v.kind)
				}
			}
		})
	}
}

func TestSourceOutOfReach(t *testing.T) {
	for want, v := range map[string]variant{
		"waits for its source: cannot reach node down": {false, volume.ErrOffline, func(w *world) {
			w.pv.Spec.NodeAffinity = pvinfo.Affinity("down")
		}},
		"node to no longer has disk 0123456789abcdef": {false, volume.ErrOffline, func(w *world) {
			w.pv.Spec.NodeAffinity = pvinfo.Affinity("to")
		}},
		"no node has disk 0123456789abcdef": {true, volume.ErrOffline, func(w *world) {
			w.content.Labels = nil
		}},
		"does not name its node": {false, volume.ErrRefused, func(w *world) {
			w.pv.Spec.NodeAffinity = nil
		}},
		"claim shop/deleted does not exist": {false, volume.ErrNotFound, func(w *world) {
			w.pv.Spec.NodeAffinity, w.request.Claim.Name = pvinfo.Affinity("down"), "deleted"
		}},
	} {
		w := newWorld(v.snapshot)
		v.change(w)
		if _, err := w.start(t).Describe(t.Context(), w.wantedSource(), w.request.Claim); !errors.Is(err, v.kind) ||
			!strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
