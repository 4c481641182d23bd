package catalog

import (
	"cmp"
	"errors"
	"testing"

	"github.com/localpath-csi/localpath-csi/pkg/backend/builtin"
	"github.com/localpath-csi/localpath-csi/pkg/disk"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func newCatalog(t *testing.T) *Catalog {
	host, err := linux.OpenDir("/", nil)
	testenv.Must(t, err)
	t.Cleanup(func() { host.Close() })
	d, err := disk.Open(host, testenv.TempDir(t)+"/disk", disk.Options{})
	testenv.Must(t, err)
	t.Cleanup(d.Close)
	return Load(Node{Backends: builtin.All(), Command: func(...string) string { return "" }}, d, nil)
}

func (c *Catalog) newVolume(path string, v volume.Volume) *volume.Volume {
	v.ID, v.Name, v.Path = volume.NewID(c.Disk.ID(), path), path, path
	v.State, v.Backend = cmp.Or(v.State, volume.Ready), cmp.Or(v.Backend, volume.Dir)
	return &v
}

func TestGetFindsOnlyWhatItsFilterAllows(t *testing.T) {
	const gone, moving = volume.ErrNotFound, volume.ErrRefused
	c := newCatalog(t)
	for name, test := range map[string]struct {
		v    volume.Volume
		want [4]error // for Any, InService, Mutable and Snapshot
	}{
		"ready":    {volume.Volume{}, [4]error{nil, nil, nil, gone}},
		"snapshot": {volume.Volume{Snapshot: true}, [4]error{nil, gone, gone, nil}},
		"fenced":   {volume.Volume{State: volume.Fenced}, [4]error{nil, nil, moving, gone}},
		"arrived":  {volume.Volume{State: volume.Arrived}, [4]error{nil, moving, moving, moving}},
		"incoming": {volume.Volume{State: volume.Incoming}, [4]error{nil, gone, gone, gone}},
		"creating": {volume.Volume{State: volume.Creating}, [4]error{nil, gone, gone, gone}},
		"deleting": {volume.Volume{State: volume.Deleting}, [4]error{nil, gone, gone, gone}},
	} {
		v := c.newVolume(name, test.v)
		testenv.Must(t, c.Claim(v))
		for filter, want := range test.want {
			if found, err := c.Get(v.ID, Filter(filter)); !errors.Is(err, want) || (found == v) != (want == nil) {
				t.Errorf("%s with filter %d: got %v, want %v", name, filter, err, want)
			}
		}
		if _, err := c.Get(volume.NewID(c.Disk.ID(), name), Any); !errors.Is(err, gone) {
			t.Errorf("another id of the name %s gives %v", name, err)
		}
	}
}

func TestAPathHasOneOwnerUntilThatIsForgotten(t *testing.T) {
	c := newCatalog(t)
	owner := c.newVolume("a/b", volume.Volume{})
	testenv.Must(t, c.Claim(owner))
	for path, overlaps := range map[string]bool{"a": true, "a/b": true, "a/b/c": true, "a/bc": false, "b": false} {
		if err := c.CheckOverlap(c.newVolume(path, volume.Volume{})); (err != nil) != overlaps {
			t.Errorf("%s: %v", path, err)
		}
	}
	c.Forget(owner)
	testenv.Must(t, c.Claim(c.newVolume("a", volume.Volume{})))
}

func TestTheReservationFollowsAHardVolume(t *testing.T) {
	c := newCatalog(t)
	v := c.newVolume("v", volume.Volume{Backend: volume.Quota, Size: 100})
	testenv.Must(t, errors.Join(c.Claim(v), c.Claim(c.newVolume("soft", volume.Volume{Size: 1000}))))
	for _, step := range []struct {
		change func(*Entry)
		want   Reservation
	}{
		{func(*Entry) {}, Reservation{Reserved: 100, Owed: 100}},
		{func(e *Entry) { e.Usage.Taken = 30 }, Reservation{Reserved: 100, Owed: 70}},
		{func(e *Entry) { e.GrowingTo = 200 }, Reservation{Reserved: 200, Owed: 170}},
		{func(e *Entry) { e.GrowingTo, e.Volume = 0, WithState(v, volume.Deleting) }, Reservation{Reserved: 30}},
	} {
		c.Update(v, step.change)
		if got := c.Reservation(); got != step.want {
			t.Fatalf("got %+v, want %+v", got, step.want)
		}
	}
	c.Forget(v)
	if got := c.Reservation(); got != (Reservation{}) {
		t.Errorf("%+v is left", got)
	}
}
