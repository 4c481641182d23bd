package history

import (
	"errors"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func (f *fixture) group(v engine.Volume) string {
	leader, err := f.resolve(f.t.Context(), v.ID, volume.Backups)
	testenv.Must(f.t, err)
	group, err := f.groupOf(f.t.Context(), leader, volume.Backups)
	if err != nil {
		return err.Error()
	}
	var names []string
	for _, m := range group {
		names = append(names, m.claim.Name)
	}
	return strings.Join(slices.Sorted(slices.Values(names)), " ")
}

func TestWhichClaimsAreCapturedTogether(t *testing.T) {
	f := newFixture(t, "here", "", nil)
	a, b, c, d := f.add("a", daily), f.add("b", daily), f.add("c", daily), f.add("d", daily)
	plain, cache := f.add("plain", nil), f.add("cache", settings{"backup": "never"})
	nfs := f.apply("nfs", daily)
	nfs.Spec.VolumeName = "nfs"
	pv := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: "nfs"}}
	pv.Spec.CSI, pv.Spec.ClaimRef = &corev1.CSIPersistentVolumeSource{Driver: "nfs", VolumeHandle: "x"}, new(refOf(nfs))
	f.api.Put(nfs, pv)
	f.apply("pending", daily)
	f.addPod("first", "Running", "a", "b", "plain", "cache", "nfs", "pending", "missing")
	f.addPod("second", "Pending", "b", "c")
	f.addPod("job", "Succeeded", "c", "d")
	want := func(v engine.Volume, names string) {
		t.Helper()
		if got := f.group(v); !strings.HasPrefix(got, names) || len(got) > len(names) && !strings.Contains(got, ":") {
			t.Errorf("%s has %q, want %q", v.Claim, got, names)
		}
	}
	want(a, "a b c")
	want(c, "a b c")
	want(d, "d")
	want(plain, "a b c plain")

	stopped := volume.Run{Time: noon, Group: []string{"c", "d"}}
	testenv.Must(t, f.Engine.NoteRun(d.ID, volume.Backups, stopped))
	want(d, "a b c d")

	testenv.Must(t, f.Engine.Delete(cache.ID))
	want(a, "a b c")
	testenv.Must(t, f.Engine.Delete(b.ID))
	want(a, "claim b is captured together with this one")
}

func TestAVolumeWithoutItsClaimIsLeftAlone(t *testing.T) {
	f := newFixture(t, "here", newFolder(t), settings{"backup": "1h"})
	orphan, released, fenced := f.add("data", nil), f.add("wal", nil), f.add("moved", nil)
	f.overdue(volume.Backups, orphan, released, fenced)
	f.poll(time.Now().Add(-day))
	testenv.Must(t, f.Engine.Bind(released.ID, released.Claim, &volume.Binding{Released: true}))
	testenv.Must(t, f.Engine.Fence(fenced.ID))
	f.add("data", settings{"backup": "never"})
	f.add("wal", settings{"backup": "never"})

	f.runNow(trackKey{orphan.ID, volume.Backups})
	for _, v := range []engine.Volume{orphan, released} {
		if _, err := f.capture(volume.Backups, v); !errors.Is(err, errNotBound) {
			t.Errorf("%s gave %v", v.Claim, err)
		}
	}
	if _, err := os.Stat(f.folder + "/shop"); err == nil {
		t.Error("a repository was written")
	}
	if _, warnings := f.poll(time.Now().Add(day)); len(warnings)+len(f.metrics()) > 0 ||
		f.Describe(orphan.ID, volume.Backups) != nil {
		t.Errorf("it warns of %v, with %v", warnings, f.metrics())
	}
	f.wantEvents()
}

func TestAVolumeThatLosesItsClaimDuringARunGetsNoPoint(t *testing.T) {
	t.Parallel()
	f := newFixture(t, "here", newFolder(t), nil)
	v := f.add("data", nil)
	var resolved atomic.Bool
	f.onRequest.Store(new(func(r *http.Request) {
		if strings.HasSuffix(r.URL.Path, "/pods") {
			resolved.Store(true)
		} else if resolved.Swap(false) {
			f.apply("data", nil)
		}
	}))
	_, err := f.capture(volume.Snapshots, v)
	wantError(t, err, "has lost its volume")
	if points := f.points(volume.Snapshots, "data"); len(points) > 0 {
		t.Errorf("it made %v", points)
	}
}
