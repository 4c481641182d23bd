package snapshot

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/kubetest"
)

var (
	online, offline, replaced, foreign = volume.NewDiskID(), volume.NewDiskID(), volume.NewDiskID(), volume.NewDiskID()
	theVolume, theSnapshot             = volume.NewID(online, "pvc"), volume.NewID(online, "snapshot")
)

type fakeEngine struct{}

func (fakeEngine) Disks() []engine.Disk {
	return []engine.Disk{
		{ID: online}, {ID: online, Offline: volume.ErrOffline}, {ID: offline, Offline: volume.ErrOffline},
	}
}
func (fakeEngine) Replaced(id volume.DiskID) bool                        { return id == replaced }
func (fakeEngine) Get(id volume.ID) (engine.Volume, error)               { return only(theVolume, id) }
func (fakeEngine) GetSnapshot(id volume.ID) (engine.Volume, error)       { return only(theSnapshot, id) }
func (fakeEngine) BindSnapshot(volume.ID, *volume.SnapshotBinding) error { return nil }

func only(held, id volume.ID) (engine.Volume, error) {
	if id != held {
		return engine.Volume{}, volume.ErrNotFound
	}
	return engine.Volume{}, nil
}

// newRound gives a round on node "here", and the bodies of the requests that it sends.
func newRound(t *testing.T) (*round, *[]string) {
	var sent []string
	router := Router{Engine: fakeEngine{}, Node: "here", Sidecar: "pod", Client: kubetest.Client(t,
		http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			sent = append(sent, string(body))
		}))}
	return &round{Router: router, online: router.disks()}, &sent
}

func newContent(owner, sidecar string, source, snapshot volume.ID) *snapshotv1.VolumeSnapshotContent {
	c := &snapshotv1.VolumeSnapshotContent{}
	c.Name, c.UID, c.ResourceVersion = "content", "uid", "7"
	c.Labels = map[string]string{ownerLabel: owner, kube.ManagedByLabel: sidecar}
	c.Spec.Driver, c.Spec.Source.VolumeHandle = volume.DriverName, new(string(source))
	if snapshot != "" {
		c.Status = &snapshotv1.VolumeSnapshotContentStatus{SnapshotHandle: new(string(snapshot))}
	}
	c.Spec.VolumeSnapshotRef = corev1.ObjectReference{Namespace: "shop", Name: "nightly", UID: "snapshot-uid"}
	return c
}

func TestWhichContentsANodeTakes(t *testing.T) {
	on := func(disk volume.DiskID) volume.ID { return volume.NewID(disk, "other") }
	anotherDrivers, preProvisioned := newContent("", "", theVolume, ""), newContent("", "", "", "")
	anotherDrivers.Spec.Driver, preProvisioned.Spec.Source.SnapshotHandle = "other.csi", new(string(theSnapshot))
	for name, c := range map[string]struct {
		content *snapshotv1.VolumeSnapshotContent
		want    bool
	}{
		"new":                                {newContent("", "", theVolume, ""), true},
		"labelled by a snapshot-controller":  {newContent("", "here", theVolume, ""), true},
		"pre-provisioned":                    {preProvisioned, true},
		"on an offline disk":                 {newContent("", "", on(offline), ""), true},
		"on a replaced disk":                 {newContent("", "", on(replaced), ""), true},
		"an earlier pod's, its disk unknown": {newContent("here", "old", on(foreign), ""), true},
		"moved here, its source deleted":     {newContent("there", "old", on(online), theSnapshot), true},
		"moved here before it was made":      {newContent("there", "old", theVolume, ""), true},
		"labelled already":                   {newContent("here", "pod", theVolume, ""), false},
		"on another node's disk":             {newContent("", "", on(foreign), ""), false},
		"moved away":                         {newContent("there", "other", on(offline), ""), false},
		"on another copy of this disk":       {newContent("there", "other", theVolume, on(online)), false},
		"with a bad handle":                  {newContent("", "", "x", ""), false},
		"another driver's":                   {anotherDrivers, false},
	} {
		r, sent := newRound(t)
		var want []string
		if c.want {
			want = []string{
				fmt.Sprintf(`{"metadata":{"labels":{%q:"here",%q:"pod"},"resourceVersion":"7"}}`, ownerLabel,
					kube.ManagedByLabel),
			}
		}
		if err := r.reconcile(t.Context(), c.content); err != nil || !slices.Equal(*sent, want) {
			t.Errorf("%s: sent %q with error %v, want %q", name, *sent, err, want)
		}
	}
}

func TestNodesWithCopiesOfADiskDoNotFight(t *testing.T) {
	r, sent := newRound(t)
	for range 3 {
		if err := r.reconcile(t.Context(), newContent("there", "other", theVolume, theSnapshot)); err != nil {
			t.Fatal(err)
		}
	}
	if len(*sent) != 1 {
		t.Fatalf("sent %q, want one patch", *sent)
	}
}

func sidecarError(code, text string) string {
	return fmt.Sprintf("Failed to create snapshot: failed to take snapshot of the volume v: %q",
		"rpc error: code = "+code+" desc = "+text)
}

func TestFailuresBecomeOneEventOfEachKind(t *testing.T) {
	r, sent := newRound(t)
	for _, message := range []string{
		"",
		sidecarError("Aborted", "still copying"),
		sidecarError("DeadlineExceeded", "context deadline exceeded"),
		"Failed to create snapshot: snapshot controller failed to update content on API server: conflict",
		sidecarError("FailedPrecondition", "only 1.5 MiB free"),
		sidecarError("FailedPrecondition", "only 900 KiB free"),
		sidecarError("FailedPrecondition", `maxPause is "0"`),
		"can not find snapshot",
	} {
		content := newContent("here", "pod", theVolume, "")
		content.Status = &snapshotv1.VolumeSnapshotContentStatus{
			Error: &snapshotv1.VolumeSnapshotError{Message: &message},
		}
		if err := r.reconcile(t.Context(), content); err != nil {
			t.Fatal(err)
		}
	}
	var messages []string
	names := map[string]bool{}
	for _, body := range *sent {
		var event corev1.Event
		if err := json.Unmarshal([]byte(body), &event); err != nil || event.InvolvedObject.UID != "snapshot-uid" {
			t.Fatalf("sent %s: %v", body, err)
		}
		if !names[event.Name] {
			names[event.Name], messages = true, append(messages, event.Message)
		}
	}
	if got, want := strings.Join(messages,
		"|"), `only 1.5 MiB free|maxPause is "0"|can not find snapshot`; got != want {
		t.Fatalf("got the events %q, want %q", got, want)
	}
}
