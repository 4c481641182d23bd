package route

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/localpath-csi/localpath-csi/pkg/backend/builtin"
	"github.com/localpath-csi/localpath-csi/pkg/config"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/shared"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

// diskless is a node that has no disk of its own, and a share for the class "shared".
func diskless(t *testing.T) *Volumes {
	c, _, err := config.Parse(fmt.Appendf(nil, `{"nodePathMap": [], "memoryDisks": [%q],
		"storageClassConfigs": {"shared": {"sharedFileSystemPath": %[1]q}}}`, testenv.TempDir(t)))
	testenv.Must(t, err)
	return open(t, c)
}

func open(t *testing.T, c *config.Config) *Volumes {
	state := testenv.TempDir(t)
	command := func(args ...string) string { return strings.Join(args, " ") }
	e, err := engine.Open(engine.Options{
		Node: "a", Backends: builtin.All(), Config: c, StateDir: state, StateDirIsDefault: true, Command: command,
	})
	testenv.Must(t, err)
	t.Cleanup(e.Close)
	shares, err := shared.Open(shared.Options{Node: e.Node(), Name: "a", StateDir: state, Config: c, Command: command})
	testenv.Must(t, err)
	t.Cleanup(shares.Close)
	return &Volumes{Engine: e, Shares: shares}
}

func TestAShareLendsItsRoomToNoLocalClass(t *testing.T) {
	v := diskless(t)
	for classes, hasRoom := range map[string]bool{"": false, "local": false, "shared": true, "local shared": true} {
		v.ClassesWith = func(map[string]string) []string { return strings.Fields(classes) }
		if got := v.Capacity(volume.Class{}); got.Largest > 0 != hasRoom {
			t.Errorf("the classes %q have %+v", classes, got)
		}
	}
}

func TestASharedVolumeIsNoSourceForALocalOne(t *testing.T) {
	v := diskless(t)
	made, err := v.Create(t.Context(), engine.Request{Name: "site", Class: volume.Class{ConfigEntry: "shared"}})
	if err != nil || !made.ID.Shared() {
		t.Fatalf("got %+v, %v", made, err)
	}
	_, err = v.Create(t.Context(), engine.Request{Name: "clone", Source: engine.Source{ID: made.ID}})
	if !errors.Is(err, shared.ErrOtherKind) {
		t.Errorf("got %v", err)
	}
}
