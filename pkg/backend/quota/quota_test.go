//go:build vm

package quota

import (
	"testing"

	"github.com/localpath-csi/localpath-csi/pkg/backend/backendtest"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func TestVMBackend(t *testing.T) {
	for _, fstype := range []string{"xfs", "ext4"} {
		t.Run(fstype, func(t *testing.T) {
			s := backendtest.Subject{
				Backend: Backend{}, Like: volume.Volume{Backend: volume.Quota, Size: 16 << 20},
				Disk: testenv.NewFilesystem(t, fstype, 320<<20, "prjquota").Path,
			}
			backendtest.Run(t, s)
			t.Run("a changed project reaches no neighbour's limit", func(t *testing.T) {
				v, victim := s.New(t), s.New(t)
				testenv.Must(t, v.WithDir(func(root *linux.Dir) error {
					return root.SetProject(victim.Volume.Project)
				}))
				if s.Backend.Grow(v.Data, 64<<20) == nil {
					t.Error("it grew")
				}
				v.Mount(0)
				if found, err := v.Parent.Quota(victim.Volume.Project); found.MaxBytes != 16<<20 {
					t.Errorf("the neighbour has %+v, %v", found, err)
				}
			})
			t.Run("forgetting drops the limit", func(t *testing.T) {
				v := s.New(t)
				testenv.Must(t, s.Backend.Forget(v.Parent, v.Volume))
				if found, err := v.Parent.Quota(v.Volume.Project); found.MaxBytes+found.MaxInodes != 0 || err != nil {
					t.Errorf("the project has %+v, %v", found, err)
				}
			})
		})
	}
}

func TestVMQuotasWorkOnlyWhereTheyAreEnforced(t *testing.T) {
	for option, want := range map[string]bool{"prjquota": true, "pqnoenforce": false, "noquota": false} {
		disk, err := linux.OpenDir(testenv.NewFilesystem(t, "xfs", 320<<20, option).Path, nil)
		testenv.Must(t, err)
		if (Backend{}).Works(disk) != want {
			t.Errorf("with %s, Works is %t", option, !want)
		}
		disk.Close()
	}
}
