//go:build vm

package engine

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func TestVMAReplacedQuotaHasItsLimitAndLeavesNoProject(t *testing.T) {
	onQuotaDisks(t, func(t *testing.T, n *node, _ *testenv.Filesystem) {
		f := &fault{err: unix.EIO, lasting: true}
		n.options.hook = f.hook
		n.restart()
		quota := kind{size: 4 * mebibyte, parameters: quotaClass}
		for step, ended := 1, false; !ended; step++ {
			v, began := n.holding("v", quota, "old"), time.Now().Truncate(time.Millisecond)
			f.arm(step)
			_, err := n.tryReplace(fromBackup(v, "new"))
			n.stop()
			f.arm(0)
			n.restart()
			if n.sharedContent([]Volume{v}) == "new" {
				n.wantOldData([]Volume{v}, n.Trash(), began)
			}
			if ended = err == nil; ended {
				n.wantAge("new", v)
				for _, v := range n.List() {
					n.wantRoomOfANewVolume(v, quota)
				}
			}
			n.wantEmptied()
		}
		for s := range n.pool.Stores {
			// XFS frees a removed inode in the background, and its project counts it until then.
			testenv.Eventually(t, func() (left error) {
				err := s.Disk.Root().EachQuota(1<<24, func(project uint32, q linux.Quota) {
					if q != (linux.Quota{}) {
						left = errors.Join(left, fmt.Errorf("project %d is left with %+v", project, q))
					}
				})
				return errors.Join(err, left)
			})
		}
	})
}
