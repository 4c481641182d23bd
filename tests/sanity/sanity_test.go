// Package sanity tests the real driver over its socket, with real mounts.
package sanity

import (
	"path/filepath"
	"testing"

	"github.com/kubernetes-csi/csi-test/v5/pkg/sanity"

	"github.com/localpath-csi/localpath-csi/tests/daemon"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func TestMain(m *testing.M) { daemon.Main(m) }

func TestCSISanity(t *testing.T) {
	testenv.NeedRoot(t)
	d := daemon.Start(t, daemon.Options{})
	config := sanity.NewTestConfig()
	config.Address = d.Socket
	config.TargetPath, config.StagingPath = filepath.Join(d.Dir, "target"), filepath.Join(d.Dir, "staging")
	sanity.Test(t, config)
	testenv.Eventually(t, func() error { return pristine(d.Disks[0]) })
}

// pristine reports any trace of a volume on a disk.
func pristine(disk string) error {
	for _, folder := range []string{"volumes", "tmp", "trash"} {
		if err := testenv.Holds(filepath.Join(disk, ".localpath", folder)); err != nil {
			return err
		}
	}
	return testenv.Holds(disk, ".localpath")
}
