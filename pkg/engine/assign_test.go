package engine

import (
	"reflect"
	"testing"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func TestARecordKeepsItsBindingAndDropsWhatWasTheOldClaims(t *testing.T) {
	n := startNode(t)
	id, first, second := n.create("a").ID, volume.Claim{
		Namespace: "shop", Name: "first",
	}, volume.Claim{Namespace: "shop", Name: "second"}
	binding := volume.Binding{
		Class: "fast", AccessModes: []string{"ReadWriteMany"}, Labels: map[string]string{"app": "db"}, Ephemeral: true,
	}
	want := func(claim volume.Claim, binding volume.Binding) {
		t.Helper()
		n.restart()
		if v, err := n.Get(id); err != nil || v.Claim != claim || !reflect.DeepEqual(v.Binding, &binding) {
			t.Fatalf("got %+v, %v", v.Volume, err)
		}
	}
	testenv.Must(t, n.Bind(id, first, &binding))
	testenv.Must(t, n.SetClaim(id, first))
	want(first, binding)
	testenv.Must(t, n.SetClaim(id, second))
	want(second, volume.Binding{Class: "fast", AccessModes: binding.AccessModes})
}

func TestAnUnconfirmedVolumeIsSparedOnceItsDiskOrNodeHasBeenElsewhere(t *testing.T) {
	for name, interlude := range map[string]func(*node){
		"nothing":         func(n *node) { testenv.Must(t, n.SetMembership("first")) },
		"another cluster": func(n *node) { testenv.Must(t, n.SetMembership("second")) },
		"another node": func(n *node) {
			home := n.options
			n.options.Node, n.options.StateDir = "other", t.TempDir()
			n.restart()
			n.options = home
		},
	} {
		n := newNode(t)
		n.options.Cluster = owners{}
		n.restart()
		testenv.Must(t, n.SetMembership("first"))
		v, err := n.tryCreate("a", 1, at("a", "csi.storage.k8s.io/pvc/name", "a")...)
		testenv.Must(t, err)
		interlude(n)
		n.restart()
		testenv.Must(t, n.DeleteIfNew(v.ID))
		if _, err := n.Get(v.ID); (err != nil) != (name == "nothing") {
			t.Errorf("after %s: %v", name, err)
		}
	}
}
