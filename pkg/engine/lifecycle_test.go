package engine

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func TestEngineAgreesWithAModel(t *testing.T) {
	rapid.Check(t, func(r *rapid.T) {
		n := startNode(t)
		defer n.stop()
		live, dead := map[string]Volume{}, []volume.ID{"unknown"}
		name := rapid.SampledFrom([]string{"a", "b", "c d", strings.Repeat("long", 32)})
		r.Repeat(map[string]func(*rapid.T){
			"create": func(r *rapid.T) {
				v := n.create(name.Draw(r, "name"))
				if before, exists := live[v.Name]; exists && before.ID != v.ID || slices.Contains(dead, v.ID) {
					r.Fatalf("%q got the wrong id, %s", v.Name, v.ID)
				}
				live[v.Name] = v
			},
			"delete": func(r *rapid.T) {
				if v, exists := live[name.Draw(r, "name")]; exists {
					testenv.Must(t, n.Delete(v.ID))
					delete(live, v.Name)
					dead = append(dead, v.ID)
				}
			},
			"delete again": func(r *rapid.T) { testenv.Must(t, n.Delete(rapid.SampledFrom(dead).Draw(r, "id"))) },
			"restart":      func(*rapid.T) { n.restart() },
			"": func(r *rapid.T) {
				for _, v := range live {
					n.wantIntact(v)
				}
				if strays, err := n.StrayPaths(); len(n.List()) != len(live) || len(strays) > 0 || err != nil {
					r.Fatalf("%d volumes, want %d; strays %q, %v", len(n.List()), len(live), strays, err)
				}
			},
		})
	})
}

func TestRacingCreatesOfOneNameMakeOneVolume(t *testing.T) {
	n := startNode(t)
	var callers sync.WaitGroup
	var ids sync.Map
	for range 16 {
		callers.Go(func() {
			if v, err := n.tryCreate("one", 1); err == nil {
				ids.Store(v.ID, nil)
			} else if !errors.Is(err, volume.ErrBusy) {
				t.Error(err)
			}
		})
	}
	callers.Wait()
	count := 0
	for range ids.Range {
		count++
	}
	if count != 1 {
		t.Errorf("got %d ids", count)
	}
	n.wantOnly("one")
}

func TestASlowCallHoldsUpOnlyItsOwnVolume(t *testing.T) {
	n := newNode(t)
	entered, proceed := make(chan struct{}), make(chan struct{})
	n.options.hook = func(op, path string) error {
		if op == "mkdir" && strings.HasSuffix(path, "-slow") {
			close(entered)
			<-proceed
		}
		return nil
	}
	n.restart()
	done := make(chan error)
	go func() { _, err := n.tryCreate("slow", 1); done <- err }()
	<-entered
	_, err := n.tryCreate("slow", 1)
	n.create("other")
	close(proceed)
	testenv.Must(t, <-done)
	wantError(t, err, volume.ErrBusy)
}

func TestTheSameNameWithAnotherRequestIsRefused(t *testing.T) {
	n := startNode(t)
	v := n.create("v")
	_, err := n.tryCreate("v", 2<<20)
	wantError(t, err, volume.ErrExists, "size")
	_, err = n.tryCreate("v", 1<<20, "mode", "0700")
	wantError(t, err, volume.ErrExists, "parameters")
	n.wantIntact(v)
}

func TestWhatNoRecordNamesIsReportedAndLeftAlone(t *testing.T) {
	n := startNode(t)
	for _, path := range []string{"/taken/keep", "/.localpath/tmp/notes/keep", "/.localpath/trash/notes/keep"} {
		testenv.Write(t, n.disk+path, "precious")
	}
	_, err := n.tryCreate("taken", 1)
	wantError(t, err, volume.ErrRefused, n.disk+"/taken", "move it away")
	n.restart()
	if strays, err := n.StrayPaths(); !slices.Equal(strays, []string{n.disk + "/taken"}) {
		t.Errorf("strays are %q, %v", strays, err)
	}
	for _, path := range []string{"/taken/keep", "/.localpath/tmp/notes/keep", "/.localpath/trash/notes/keep"} {
		testenv.WantFile(t, n.disk+path, "precious")
	}
}

func TestUndoingACreationNeverErasesFiles(t *testing.T) {
	n := startNode(t)
	v := n.create("v")
	n.stop()
	n.editRecord("v", `"ready"`, `"creating"`)
	n.restart()
	testenv.WantFile(t, v.HostPath()+"/data", "v")
}

func TestAMissingDirectoryIsNeverMadeAgain(t *testing.T) {
	n := startNode(t)
	v := n.create("v")
	testenv.Must(t, os.RemoveAll(v.HostPath()))
	n.restart()
	_, err := n.tryCreate("v", 1<<20)
	testenv.Must(t, err)
	wantError(t, n.Publish(PublishRequest{ID: v.ID, Target: n.target("t")}), volume.ErrNotFound, v.HostPath())
	testenv.Must(t, errors.Join(testenv.Holds(n.disk, ".localpath"), testenv.Holds(n.base, "disk", "state"),
		n.Delete(v.ID)))
	n.wantOnly()
}

func TestALinkInPlaceOfAVolumeIsNeitherMountedNorFollowed(t *testing.T) {
	n := startNode(t)
	v := n.create("v")
	testenv.Write(t, n.base+"/decoy/keep", "precious")
	testenv.Must(t, errors.Join(os.RemoveAll(v.HostPath()), os.Symlink(n.base+"/decoy", v.HostPath())))
	wantError(t, n.Publish(PublishRequest{ID: v.ID, Target: n.target("t")}), volume.ErrNotFound, "link")
	testenv.Must(t, n.Delete(v.ID))
	n.wantOnly()
	testenv.WantFile(t, n.base+"/decoy/keep", "precious")
}

func TestADamagedRecordCostsOneVolumeAndNoData(t *testing.T) {
	for name, edit := range map[string][2]string{
		"not JSON":        {"{", "\x00"},
		"unknown state":   {"ready", "reedy"},
		"unknown backend": {`"dir"`, `"tape"`},
		"path outside":    {`"path": "v"`, `"path": "../decoy"`},
		"path is disk":    {`"path": "v"`, `"path": "."`},
		"path is ours":    {`"path": "v"`, `"path": ".localpath"`},
		"another name":    {`"name": "v"`, `"name": "w"`},
	} {
		t.Run(name, func(t *testing.T) {
			n := startNode(t)
			v, neighbour := n.create("v"), n.create("neighbour")
			n.stop()
			n.editRecord("v", edit[0], edit[1])
			n.restart()
			_, err := n.tryCreate("v", 1<<20)
			for _, err := range []error{
				err, n.Delete(v.ID), n.Publish(PublishRequest{ID: v.ID, Target: n.target("t")}),
			} {
				wantError(t, err, volume.ErrRefused, n.record("v"), "damaged")
			}
			if damage := n.Disks()[0].Damage; len(damage) != 1 {
				t.Errorf("reported %q", damage)
			}
			n.wantIntact(neighbour)
			n.editRecord("v", edit[1], edit[0])
			n.wantIntact(v)
		})
	}
}

func TestTwoRecordsOfOneDirectoryEraseNothing(t *testing.T) {
	n := startNode(t)
	a, b := n.create("a"), n.create("b")
	n.stop()
	n.editRecord("a", `"path": "a"`, `"path": "b"`)
	n.restart()
	wantError(t, n.Delete(a.ID), volume.ErrRefused)
	wantError(t, n.Delete(b.ID), volume.ErrRefused)
	n.editRecord("a", `"path": "b"`, `"path": "a"`)
	n.restart()
	n.wantIntact(a)
	n.wantIntact(b)
}

func TestDeletingNeedsNoFreeSpace(t *testing.T) {
	for _, fstype := range []string{"ext4", "xfs", "btrfs"} {
		t.Run(fstype, func(t *testing.T) {
			n := startNode(t, testenv.NewFilesystem(t, fstype, 320<<20).Path+"/disk")
			v := n.create("hog")
			testenv.Fill(t, v.HostPath())
			_, err := n.tryCreate("more", 1)
			wantError(t, err, volume.ErrNoSpace, "full")
			n.restart()
			testenv.Must(t, n.Delete(v.ID))
			n.wantOnly()
			testenv.Eventually(t, func() error { _, err := n.tryCreate("more", 1); return err })
		})
	}
}

func TestModeAndOwnerIgnoreTheUmask(t *testing.T) {
	testenv.NeedRoot(t)
	defer unix.Umask(unix.Umask(0o077))
	n := startNode(t)
	for want, parameters := range map[string][]string{
		"777 0 0": nil, "2770 999 2000": {"mode", "2770", "uid", "999", "gid", "2000"},
	} {
		var stat unix.Stat_t
		testenv.Must(t, unix.Stat(n.create(want, parameters...).HostPath(), &stat))
		if got := fmt.Sprintf("%o %d %d", stat.Mode&0o7777, stat.Uid, stat.Gid); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestOnlyAVolumeThatCanHoldNothingIsAbandoned(t *testing.T) {
	n := newNode(t)
	n.options.Cluster = owners{}
	n.restart()
	made := map[string]Volume{}
	for _, name := range []string{"abandoned", "confirmed", "filled", "mounted"} {
		v, err := n.tryCreate(name, 1, at(name, "csi.storage.k8s.io/pvc/name", name)...)
		testenv.Must(t, err)
		made[name] = v
	}
	testenv.Write(t, made["filled"].HostPath()+"/file", "by hand")
	testenv.Must(t,
		errors.Join(n.ClearNew(made["confirmed"].ID), n.Unpublish(made["mounted"].ID, n.mount(made["mounted"], "t"))))
	n.restart()
	if unconfirmed := n.NewVolumes(); len(unconfirmed) != 2 {
		t.Errorf("unconfirmed: %v", unconfirmed)
	}
	for _, v := range made {
		testenv.Must(t, n.DeleteIfNew(v.ID))
	}
	n.wantOnly("confirmed", "filled", "mounted")
	if unconfirmed := n.NewVolumes(); len(unconfirmed) != 0 {
		t.Errorf("still unconfirmed: %v", unconfirmed)
	}
	testenv.Must(t, testenv.Holds(n.options.StateDir+"/new"))
}
