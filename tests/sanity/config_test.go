package sanity

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/localpath-csi/localpath-csi/tests/daemon"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func TestAConfigFileIsReloadedAndABadEditChangesNothing(t *testing.T) {
	dir := testenv.TempDir(t)
	file := dir + "/config.json"
	d := daemon.New(t, daemon.Options{Dir: dir, Args: []string{"--config", file}})
	edit := func(text, logged string) {
		before := strings.Count(d.Log(), logged)
		testenv.Write(t, file, text)
		testenv.Eventually(t, func() error {
			if strings.Count(d.Log(), logged) == before {
				return errors.New("the edit was not noticed")
			}
			return nil
		})
	}
	wantOn := func(name, disk string) *csi.Volume {
		v := create(t, d, createRequest(name))
		if path := v.GetVolumeContext()["path"]; path != dir+"/"+disk+"/"+name {
			t.Errorf("%s is at %s, want it on %s", name, path, disk)
		}
		return v
	}
	using := func(disk string) string {
		return fmt.Sprintf(`{"nodePathMap": [{"node": "node1", "paths": [%q]}]}`, dir+"/"+disk)
	}

	testenv.Write(t, file, "{")
	if err := d.TryStart(); err == nil || !strings.Contains(err.Error(), "line 1") {
		t.Fatalf("a bad file at start: %v", err)
	}
	testenv.Write(t, file, using("first"))
	d.Restart()
	old := wantOn("a", "first")
	edit(`{"nodePathMap": [{"node": "node1", "paths": ["relative"]}]}`, "use an absolute path")
	wantOn("b", "first")
	edit(using("second"), "Loaded the configuration")
	wantOn("c", "second")
	d.Restart()
	_, err := d.DeleteVolume(t.Context(), &csi.DeleteVolumeRequest{VolumeId: old.GetVolumeId()})
	testenv.Must(t, errors.Join(err, testenv.Holds(dir+"/first", ".localpath", "b")))
}
