// Package sanity tests the real driver over its socket, with real mounts.
package sanity

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/kubernetes-csi/csi-test/v5/pkg/sanity"
	"github.com/onsi/ginkgo/v2"
	"github.com/onsi/gomega"

	"github.com/localpath-csi/localpath-csi/tests/daemon"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func TestMain(m *testing.M) { daemon.Main(m) }

type sanityCase struct {
	name, accessType string
	parameters       map[string]string
}

func TestCSISanity(t *testing.T) {
	// Growing ext4 takes a capability that not every machine gives; the run in the virtual machine covers it.
	runSanity(t, testenv.NewFilesystem(t, "ext4", 8<<30),
		sanityCase{"dir", "mount", nil},
		sanityCase{"xfs image", "mount", map[string]string{"sizeLimit": "hard", "backend": "image", "fstype": "xfs"}},
		sanityCase{"block", "block", map[string]string{"sizeLimit": "hard"}},
		sanityCase{"shared", "mount", map[string]string{"storageClassConfig": "shared"}},
	)
}

// runSanity may be called once in a process, as Ginkgo may.
func runSanity(t *testing.T, filesystem *testenv.Filesystem, cases ...sanityCase) {
	var failures []string
	t.Cleanup(func() { // after the driver's log, so that the end of the output has the cause
		for _, failure := range failures {
			t.Log(failure)
		}
	})
	ginkgo.ReportAfterEach(func(spec ginkgo.SpecReport) {
		if spec.Failed() {
			failures = append(failures, spec.FullText()+": "+spec.FailureMessage())
		}
	})
	disk, share, configFile := filesystem.Path+"/disk", filesystem.Path+"/share", filesystem.Path+"/config.json"
	testenv.Must(t, os.Mkdir(share, 0o755))
	testenv.Write(t, configFile, fmt.Sprintf(`{"storageClassConfigs": {"shared": {"sharedFileSystemPath": %q}},
		"nodePathMap": [{"node": "DEFAULT_PATH_FOR_NON_LISTED_NODES", "paths": [%q]}]}`, share, disk))
	d := daemon.Start(t, daemon.Options{Args: []string{"--config", configFile}})
	for _, c := range cases {
		config := sanity.NewTestConfig()
		config.Address, config.TestVolumeAccessType, config.TestVolumeParameters = d.Socket, c.accessType, c.parameters
		config.TestVolumeSize, config.TestVolumeExpandSize = 256<<20, 320<<20
		config.TargetPath, config.StagingPath = filepath.Join(d.Dir, "target"), filepath.Join(d.Dir, "staging")
		ginkgo.Describe(c.name, func() { t.Cleanup(sanity.GinkgoTest(&config).Finalize) })
	}
	gomega.RegisterFailHandler(ginkgo.Fail)
	if !ginkgo.RunSpecs(t, "csi-sanity") {
		return
	}
	testenv.Eventually(t, func() error { return errors.Join(pristine(disk), pristineShare(share)) })
	testenv.Must(t, testenv.NoLoops(t, disk))
}

// pristine reports any trace of a volume on a disk.
func pristine(disk string) error {
	for _, folder := range []string{"volumes", "images", "snapshots", "tmp", "trash"} {
		if err := testenv.Holds(filepath.Join(disk, ".localpath", folder)); err != nil {
			return err
		}
	}
	return testenv.Holds(disk, ".localpath")
}

func pristineShare(share string) (err error) {
	for _, folder := range []string{"volumes", "paths", "mounts", "aside", "drafts", "erasing"} {
		err = errors.Join(err, testenv.Holds(filepath.Join(share, ".localpath/shared", folder)))
	}
	return errors.Join(err, testenv.Holds(share, ".localpath"))
}
