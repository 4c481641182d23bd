package history

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/backend/builtin"
	"github.com/localpath-csi/localpath-csi/pkg/config"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/node/records"
	"github.com/localpath-csi/localpath-csi/pkg/restic/storage"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/kubetest"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

const password = "hush-hush-password"

func TestMain(m *testing.M) {
	_ = os.Setenv("GORACE", "atexit_sleep_ms=0") // else each worker takes a second to end
	os.Exit(m.Run())
}

type settings = map[string]string

// fixture is a cluster of one node and one class. Its claims are in namespace shop.
type fixture struct {
	*Service
	Engine    *engine.Engine
	t         *testing.T
	api       *kubetest.Server
	folder    string // of the backups
	requests  atomic.Int64
	onRequest atomic.Pointer[func(*http.Request)]

	class   atomic.Pointer[storagev1.StorageClass]
	pending sync.Map // by volume.Claim
	made    int
}

func newFolder(t *testing.T) string {
	folder := testenv.TempDir(t)
	testenv.Write(t, folder+"/"+storage.Marker, "")
	return folder
}

func newFixture(t *testing.T, cluster, folder string, class settings) *fixture {
	f := &fixture{t: t, folder: folder, api: kubetest.NewServer(t, &corev1.Namespace{
		ObjectMeta: metav1.ObjectMeta{Name: metav1.NamespaceSystem, UID: types.UID(cluster)},
	})}
	client := kubetest.Client(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		f.requests.Add(1)
		if hook := f.onRequest.Load(); hook != nil {
			(*hook)(r)
		}
		f.api.ServeHTTP(w, r)
	}))
	f.Service = New(client, "a", v1alpha1.Namespace, "/")
	dir := testenv.TempDir(t)
	disks, err := config.Everywhere([]string{dir + "/disk"})
	testenv.Must(t, err)
	f.Engine, err = engine.Open(engine.Options{
		Node: "a", Backends: builtin.All(), Config: disks, StateDir: dir + "/state", StateDirIsDefault: true,
		MemoryDisks: []string{dir + "/disk"}, Command: func(args ...string) string { return strings.Join(args, " ") },
		Restorer: f.Service,
	})
	testenv.Must(t, err)
	t.Cleanup(f.Engine.Close)
	f.Service.Engine, f.Watches = f.Engine, f
	f.setClass(class)
	if folder != "" {
		f.setSecret(folder, password)
	}
	return f
}

func (f *fixture) PendingClaim(name volume.Claim) *corev1.PersistentVolumeClaim {
	found, _ := f.pending.Load(name)
	claim, _ := found.(*corev1.PersistentVolumeClaim)
	return claim
}

func (f *fixture) Class(string) (*storagev1.StorageClass, bool) { return f.class.Load(), true }

func (f *fixture) setClass(parameters settings) {
	f.class.Store(&storagev1.StorageClass{Parameters: parameters})
}

func (f *fixture) setSecret(repository, password string) {
	f.api.Put(&corev1.Secret{
		ObjectMeta: metav1.ObjectMeta{Namespace: v1alpha1.Namespace, Name: v1alpha1.BackupSecret},
		Data:       map[string][]byte{"RESTIC_REPOSITORY": []byte(repository), "RESTIC_PASSWORD": []byte(password)},
	})
}

func shop(name string) volume.Claim { return volume.Claim{Namespace: "shop", Name: name} }

// apply makes a Pending claim. Its annotations lack the driver's prefix.
func (f *fixture) apply(name string, annotations settings) *corev1.PersistentVolumeClaim {
	f.made++
	claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{
		Namespace: "shop", Name: name, UID: types.UID(fmt.Sprintf("%p-%d", f, f.made)), Annotations: settings{},
	}}
	for key, value := range annotations {
		claim.Annotations[volume.DriverName+"/"+key] = value
	}
	f.api.Put(claim)
	f.pending.Store(shop(name), claim)
	return claim
}

func (f *fixture) request(claim *corev1.PersistentVolumeClaim) engine.Request {
	class, err := volume.ParseClass(f.class.Load().Parameters)
	testenv.Must(f.t, err)
	class.Claim = claims.Key(claim)
	return engine.Request{Name: claims.VolumeName(claim), Class: class}
}

func (f *fixture) provision(claim *corev1.PersistentVolumeClaim) (engine.Volume, error) {
	v, err := f.Engine.Create(f.t.Context(), f.request(claim))
	if err == nil {
		f.bind(claim, v)
	}
	return v, err
}

func (f *fixture) bind(claim *corev1.PersistentVolumeClaim, v engine.Volume) {
	pv := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: v.Name}}
	pv.Spec.CSI = &corev1.CSIPersistentVolumeSource{Driver: volume.DriverName, VolumeHandle: string(v.ID)}
	pv.Spec.NodeAffinity, pv.Spec.ClaimRef, claim.Spec.VolumeName = pvinfo.Affinity("a"), new(refOf(claim)), v.Name
	f.api.Put(pv, claim)
	f.pending.Delete(claims.Key(claim))
	testenv.Must(f.t, f.Engine.Bind(v.ID, v.Claim, &volume.Binding{
		Annotations: records.LastingAnnotations(claim), Ephemeral: claims.IsEphemeral(claim),
	}))
}

// add makes a bound claim with no look at its backups, and with its name in a file.
func (f *fixture) add(name string, annotations settings) engine.Volume {
	f.t.Helper()
	claim := f.apply(name, settings{"restore": "never"})
	v, err := f.Engine.Create(f.t.Context(), f.request(claim))
	testenv.Must(f.t, err)
	testenv.Write(f.t, v.HostPath()+"/file", name)
	f.bind(claim, v)
	if annotations != nil {
		f.annotate(v, annotations)
	}
	return v
}

func (f *fixture) annotate(v engine.Volume, annotations settings) {
	claim, err := f.api.Client.Claims("shop").Get(f.t.Context(), v.Claim.Name)
	testenv.Must(f.t, err)
	for key, value := range annotations {
		claim.Annotations[volume.DriverName+"/"+key] = value
	}
	f.bind(claim, v)
}

func (f *fixture) addPod(name string, phase corev1.PodPhase, claims ...string) {
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: name}}
	pod.Spec.NodeName, pod.Status.Phase = "a", phase
	for _, claim := range claims {
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{VolumeSource: corev1.VolumeSource{
			PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim},
		}})
	}
	f.api.Put(pod)
}

// overdue gives volumes a last run of two days ago. It comes before their first poll.
func (f *fixture) overdue(keeping volume.Keeping, volumes ...engine.Volume) {
	for _, v := range volumes {
		testenv.Must(f.t, f.Engine.NoteRun(v.ID, keeping, volume.Run{Time: time.Now().Add(-48 * time.Hour).Round(0)}))
	}
}

// start runs the scheduler until stop.
func (f *fixture) start() (stop func()) {
	ctx, cancel := context.WithCancel(f.t.Context())
	var running sync.WaitGroup
	running.Go(func() { f.Run(ctx) })
	stop = func() {
		cancel()
		running.Wait()
	}
	f.t.Cleanup(stop)
	return stop
}

func (f *fixture) runNow(key trackKey) {
	f.t.Helper()
	taken := f.tryStart(key, time.Now())
	if taken == nil {
		f.t.Fatalf("%v cannot start", key)
	}
	f.runScheduled(f.t.Context(), key, taken)
}

func (f *fixture) capture(keeping volume.Keeping, v engine.Volume) (nodeapi.TaskResult, error) {
	return f.Capture(f.t.Context(), nodeapi.Capture{Keeping: keeping, Volume: v.ID}, func(nodeapi.Progress) {})
}

func (f *fixture) backUp(v engine.Volume) []volume.Point {
	f.t.Helper()
	result, err := f.capture(volume.Backups, v)
	testenv.Must(f.t, err)
	return result.Points
}

func (f *fixture) points(keeping volume.Keeping, name string) (points []volume.Point) {
	f.t.Helper()
	all, err := f.List(f.t.Context(), nodeapi.PointsQuery{Keeping: keeping, Claim: shop(name)})
	testenv.Must(f.t, err)
	for _, found := range all {
		points = append(points, found.Points...)
	}
	return points
}

// wantEvents checks the claims' events, each written as CLAIM:REASON.
func (f *fixture) wantEvents(want ...string) {
	f.t.Helper()
	all, err := f.api.Client.Events("shop").List(f.t.Context(), metav1.ListOptions{})
	testenv.Must(f.t, err)
	var got, messages []string
	for _, event := range all.Items {
		got, messages = append(got, event.InvolvedObject.Name+":"+event.Reason), append(messages, event.Message)
	}
	slices.Sort(got)
	if slices.Sort(want); !slices.Equal(got, want) || strings.Contains(fmt.Sprint(messages), password) {
		f.t.Errorf("the events are %q, want %q: %q", got, want, messages)
	}
}

func wantError(t *testing.T, err error, texts ...string) {
	t.Helper()
	for _, text := range texts {
		if err == nil || !strings.Contains(err.Error(), text) || strings.Contains(err.Error(), password) {
			t.Errorf("got %v, want %q and no key", err, text)
		}
	}
}
