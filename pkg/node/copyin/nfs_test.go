//go:build vm

package copyin

import (
	"errors"
	"os"
	"strings"
	"testing"

	"github.com/localpath-csi/localpath-csi/tests/testenv"
	"github.com/localpath-csi/localpath-csi/tests/treetest"
)

// The copier's machine has cached what another then changes.
func TestVMTheLastPassSeesWhatAnotherNFSClientWrote(t *testing.T) {
	server := testenv.NewNFS(t, "no_root_squash")
	for _, version := range []string{"3", "4.2"} {
		app, to := server.Mount(version).Path+"/"+version, testenv.TempDir(t)
		for _, name := range []string{"same-size", "grows", "goes", "folder/stays"} {
			testenv.Write(t, app+"/data/"+name, "one")
		}
		testenv.Write(t, app+"/data/empty", "")
		c := open(t, server.Mount(version).Path+"/"+version, to)
		testenv.Must(t, c.Pass(t.Context(), live))

		testenv.Must(t, treetest.Overwrite(app+"/data/same-size", []byte("two"), 0))
		testenv.Must(t, os.Remove(app+"/data/goes"))
		for _, name := range []string{"grows", "empty", "folder/new"} {
			testenv.Write(t, app+"/data/"+name, "longer")
		}
		testenv.Must(t, c.Pass(t.Context(), last))
		wantEqual(t, server.Folder+"/"+version, to)
	}
}

func TestVMACopyFromNFSThatSquashesRootIsWholeOrFails(t *testing.T) {
	server, to := testenv.NewNFS(t, "root_squash"), testenv.TempDir(t)
	private := server.Folder + "/data/private"
	testenv.Write(t, private+"/file", "one")
	testenv.Must(t, errors.Join(os.Chmod(private, 0o700), os.Chmod(private+"/file", 0o600)))
	err := open(t, server.Mount("4.2").Path, to).Pass(t.Context(), last)
	if err == nil || !strings.Contains(err.Error(), "no_root_squash") {
		t.Errorf("for root's own files: got %v", err)
	}
	testenv.Must(t, errors.Join(os.Chown(private, 70, 70), os.Chown(private+"/file", 70, 70)))
	testenv.Must(t, open(t, server.Mount("4.2").Path, to).Pass(t.Context(), last))
	wantEqual(t, server.Folder, to)
}
