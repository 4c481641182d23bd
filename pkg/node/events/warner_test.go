package events

import (
	"encoding/json"
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/kubetest"
)

// world is a node with one disk and one volume, both of size 1000, and its API server.
type world struct {
	t        *testing.T
	disk     engine.Disk
	volume   engine.Volume
	pv       corev1.PersistentVolume
	client   *kube.Client
	stateDir string
	warner   *Warner
	now      time.Time

	mu                sync.Mutex
	events            []corev1.Event
	away, losesAnswer bool
}

func newWorld(t *testing.T) *world {
	w := &world{t: t, stateDir: t.TempDir(), now: time.Now(), disk: engine.Disk{Path: "/disk", Size: 1000, Free: 500}}
	w.volume = engine.Volume{
		Volume: &volume.Volume{ID: "id", Name: "pv", Size: 1000, Backend: volume.Dir}, Disk: "/disk", UsedInodes: 1,
	}
	w.pv.Spec.CSI = &corev1.CSIPersistentVolumeSource{Driver: volume.DriverName, VolumeHandle: "id"}
	w.pv.Spec.ClaimRef = &corev1.ObjectReference{Namespace: "shop", Name: "data", UID: "claim-uid"}
	w.pv.Status.Phase = corev1.VolumeBound
	api := http.NewServeMux()
	api.Handle("GET /api/v1/persistentvolumes/pv", kubetest.Object(&w.pv))
	api.HandleFunc("POST /api/v1/namespaces/{namespace}/events", w.createEvent)
	w.client = kubetest.Client(t, api)
	w.restart()
	return w
}

func (w *world) createEvent(out http.ResponseWriter, r *http.Request) {
	w.mu.Lock()
	defer w.mu.Unlock()
	var event corev1.Event
	switch err := json.NewDecoder(r.Body).Decode(&event); {
	case err != nil || w.away:
		out.WriteHeader(http.StatusServiceUnavailable)
	case slices.ContainsFunc(w.events, func(e corev1.Event) bool { return e.Name == event.Name }):
		out.WriteHeader(http.StatusConflict)
	default:
		event.Namespace = r.PathValue("namespace")
		if w.events = append(w.events, event); w.losesAnswer {
			out.WriteHeader(http.StatusGatewayTimeout)
		}
	}
}

func (w *world) Disks() []engine.Disk { return []engine.Disk{w.disk} }

func (w *world) List() []engine.Volume {
	if w.disk.Offline != nil {
		return nil
	}
	return []engine.Volume{w.volume}
}

func (w *world) restart() { w.warner = NewWarner(w.client, "node1", w.stateDir, w) }

// after lets time pass, and checks the reasons of all events so far.
func (w *world) after(span time.Duration, want ...string) {
	w.t.Helper()
	for end := w.now.Add(span); w.now.Before(end); w.now = w.now.Add(pollInterval) {
		w.warner.poll(w.t.Context(), w.now)
	}
	var got []string
	for _, event := range w.events {
		got = append(got, event.Reason)
	}
	if !slices.Equal(got, want) {
		w.t.Fatalf("got the events %v, want %v", got, want)
	}
}

func TestAnUnfitDiskWarnsItsNodeAndItsClaims(t *testing.T) {
	w := newWorld(t)
	w.disk.Unfit = errors.New("in memory")
	w.after(time.Hour, diskUnfit, dataAtRisk)
	if node, claim := w.events[0].InvolvedObject, w.events[1].InvolvedObject; node.Name != "node1" ||
		claim.UID != "claim-uid" {
		t.Errorf("the events are about %v and %v", node, claim)
	}
}

func TestAnEpisodeWarnsOnce(t *testing.T) {
	for reason, set := range map[string]func(w *world, level int){ // from 0, well, to 2, in problem
		volumeOverSize: func(w *world, level int) { w.volume.UsedBytes = []int64{900, 1000, 1001}[level] },
		diskNearlyFull: func(w *world, level int) { w.disk.Free = []int64{120, 100, 99}[level] },
		diskOffline:    func(w *world, level int) { w.disk.Offline = []error{nil, nil, errors.New("gone")}[level] },
	} {
		t.Run(reason, func(t *testing.T) {
			w := newWorld(t)
			set(w, 1)
			w.after(time.Hour)
			for _, level := range []int{2, 0, 2, 1, 2} {
				set(w, level)
				if level == 1 && reason != diskOffline {
					w.after(time.Hour, reason) // at the limit it is not over, however long that lasts
				}
				w.after(time.Minute, reason)
			}
			w.events = nil // the API server has dropped it
			w.restart()
			w.after(time.Hour)
			set(w, 0)
			w.after(quietPeriod + time.Minute)
			set(w, 2)
			w.after(time.Minute, reason)
		})
	}
}

func TestAnEpisodeLastsWhileAVolumeCannotBeMeasured(t *testing.T) {
	w := newWorld(t)
	w.volume.UsedBytes = 2000
	w.after(time.Minute, volumeOverSize)
	w.disk.Offline = errors.New("gone")
	w.after(time.Hour, volumeOverSize, diskOffline)
	w.disk.Offline, w.volume.UsedBytes, w.volume.UsedInodes = nil, 0, 0
	w.after(time.Hour, volumeOverSize, diskOffline)
	w.volume.UsedBytes, w.volume.UsedInodes = 2000, 1
	w.after(time.Hour, volumeOverSize, diskOffline)
}

func TestAWarningWaitsForTheAPIServerAndIsNotDoubledByALostAnswer(t *testing.T) {
	w := newWorld(t)
	w.disk.Offline, w.away = errors.New("the engine's words"), true
	w.after(time.Minute)
	w.away, w.losesAnswer = false, true
	w.after(retryInterval, diskOffline)
	w.restart()
	w.after(time.Hour, diskOffline)
	if e := w.events[0]; e.Message != "the engine's words" || e.InvolvedObject.Kind != "Node" ||
		e.InvolvedObject.Name != "node1" || e.Type != "Warning" {
		t.Errorf("got %v", &e)
	}
}

func TestOnlyTheBoundClaimOfASoftVolumeIsWarned(t *testing.T) {
	w := newWorld(t)
	w.volume.UsedBytes, w.volume.Backend = 2000, volume.Image
	w.after(time.Minute)
	w.volume.Backend, w.volume.Size = volume.Dir, 0
	w.after(time.Minute)
	w.volume.Size, w.pv.Status.Phase = 1000, corev1.VolumeReleased
	w.after(time.Minute)
	w.pv.Status.Phase, w.pv.Spec.CSI.VolumeHandle = corev1.VolumeBound, "another"
	w.after(time.Minute)
	w.pv.Spec.CSI.VolumeHandle = "id"
	w.after(time.Minute, volumeOverSize)
	if e := w.events[0]; e.Namespace != "shop" || e.InvolvedObject.Name != "data" ||
		e.InvolvedObject.UID != "claim-uid" {
		t.Errorf("got %v", &e)
	}
}

func TestWarningsNeedNoWorkingStateFolder(t *testing.T) {
	w := newWorld(t)
	if err := os.Mkdir(filepath.Join(w.stateDir, episodesFile), 0o700); err != nil {
		t.Fatal(err)
	}
	w.restart()
	w.disk.Free = 0
	w.after(time.Minute, diskNearlyFull)
}

func TestOrphansAreReportedOnceAndOnlyWhenTheirCountIsSettled(t *testing.T) {
	w := newWorld(t)
	count, settled := 0, true
	w.warner.Orphans = func() (int, bool) { return count, settled }
	w.after(time.Hour)
	count, settled = 1, false
	w.after(time.Hour)
	settled = true
	w.after(3*time.Hour, dataOrphaned)
	count, settled = 0, false
	w.after(time.Hour, dataOrphaned)
	count, settled = 2, true
	w.after(time.Hour, dataOrphaned)
}
