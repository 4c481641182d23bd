package backup_test

import (
	"bytes"
	"encoding/gob"
	"errors"
	"os"
	"reflect"
	"testing"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

// frozen is what a repository in testdata must give. Add a file for a new format, and never write one again.
type frozen struct {
	Points []volume.Point
	Models map[string][]string
}

func TestStoredFormatStaysReadable(t *testing.T) {
	t.Parallel()
	r := newBareRig(t, newDisk(t, "ext4"), newFolder(t), "db")
	top := r.client.Remote.Repository
	if name := os.Getenv("FREEZE_AS"); name != "" {
		r.withQuickKey().plantOddities()
		first := r.capture()
		r.write("plain", []byte("changed"), 0)
		r.member.Like.Manual, r.member.Like.Hard = true, true
		var text bytes.Buffer // JSON would not keep the names that are not UTF-8
		err := gob.NewEncoder(&text).Encode(frozen{[]volume.Point{first, r.capture()}, r.models})
		r.must(errors.Join(err, os.WriteFile(top+"/want.gob", text.Bytes(), 0o600)))
		testenv.Run(t, "tar", "-czf", "testdata/"+name+".tar.gz", "-C", top, "ns", "want.gob")
		return
	}
	testenv.Run(t, "tar", "-xzf", "testdata/format-1.tar.gz", "-C", top)
	var want frozen
	text, err := os.ReadFile(top + "/want.gob")
	r.must(errors.Join(err, gob.NewDecoder(bytes.NewReader(text)).Decode(&want)))
	if got := r.points(); !reflect.DeepEqual(got, want.Points) {
		t.Fatalf("got\n%v\nwant\n%v", got, want.Points)
	}
	r.models = want.Models
	r.capture() // as its owner
	r.wantAllRestore()
}
