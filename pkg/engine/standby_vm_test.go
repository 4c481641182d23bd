//go:build vm

package engine

import (
	"testing"

	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func TestVMAStandbyWithAQuotaFollowsItsPrimaryAndTakesOver(t *testing.T) {
	for _, fstype := range []string{"xfs", "ext4"} {
		t.Run(fstype, func(t *testing.T) {
			start := func() *node {
				return startNode(t, testenv.NewFilesystem(t, fstype, 320*mebibyte, "prjquota").Path+"/disk")
			}
			from, to := start(), start()
			followAndTakeOver(from, to, kind{size: 8 * mebibyte, step: 8 * mebibyte, parameters: quotaClass})
			moveAboutWhenNearlyFull(from, to, quotaClass, 2*mebibyte)
		})
	}
}
