package engine

import (
	"errors"
	"os"
	"strings"
	"testing"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func wantText(t *testing.T, file string, texts ...string) {
	t.Helper()
	content, err := os.ReadFile(file)
	for _, text := range texts {
		if !strings.Contains(strings.Join(strings.Fields(string(content)), ""), text) {
			t.Fatalf("%s lacks %s (%v):\n%s", file, text, err, content)
		}
	}
}

func TestARecordKeepsTheFieldsOfALaterRelease(t *testing.T) {
	n := startNode(t)
	v, claim := n.create("v", "keepDeletedFor", "1h"), volume.Claim{Namespace: "shop", Name: "data"}
	testenv.Must(t, n.Bind(v.ID, claim, &volume.Binding{Class: "fast", Labels: map[string]string{"old": "label"}}))
	n.editRecord("v", `"name": "v",`, `"name": "v", "epoch": 9007199254740993,`)
	n.editRecord("v", `"storageClass"`, `"standby": {"node": "b"}, "storageClass"`)
	for _, change := range []func() error{
		func() error { return errors.Join(n.Fence(v.ID), n.Unfence(v.ID)) },
		func() error { return n.Bind(v.ID, claim, &volume.Binding{Class: "fast"}) },
		func() error { _, err := n.Grow(v.ID, n.mount(v, "t"), SizeRange{Required: 2 << 20}); return err },
		func() error {
			testenv.Must(t, errors.Join(n.Unpublish(v.ID, n.target("t")), n.Delete(v.ID)))
			_, err := n.Restore(t.Context(), v.ID)
			return err
		},
	} {
		n.restart()
		testenv.Must(t, change())
		wantText(t, n.record("v"), `"epoch":9007199254740993`, `"standby":{"node":"b"}`)
	}
	n.restart()
	if now, err := n.Get(v.ID); err != nil || now.Size != 2<<20 || now.Binding.Labels != nil {
		t.Errorf("got %+v, %v", now.Volume, err)
	}
}

// A full disk has no room for a new record.
func TestAChangeOfStateLeavesALaterReleasesRecordInPlace(t *testing.T) {
	n := startNode(t)
	v := n.create("v")
	n.editRecord("v", `"name": "v",`, `"name": "v", "epoch": 2,`)
	before, err := os.Stat(n.record("v"))
	testenv.Must(t, errors.Join(err, n.Fence(v.ID)))
	if after, err := os.Stat(n.record("v")); err != nil || !os.SameFile(before, after) {
		t.Errorf("the record was replaced: %v", err)
	}
}

func TestTheListOfDisksAndADisksIdentityKeepTheFieldsOfALaterRelease(t *testing.T) {
	n := startNode(t)
	n.stop()
	files := []string{n.options.StateDir + "/disks.json", n.disk + "/.localpath/disk.json"}
	for _, file := range files {
		text, err := os.ReadFile(file)
		testenv.Must(t, err)
		testenv.Write(t, file, strings.Replace(string(text), "{", `{"later": [1],`, 1))
	}
	n.disks = append(n.disks, n.base+"/second")
	n.restart()
	wantText(t, files[0], `"later":[1]`, n.base+"/second")
	wantText(t, files[1], `"later":[1]`)
}
