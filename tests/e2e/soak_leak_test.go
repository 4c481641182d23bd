//go:build e2e

package e2e

import (
	"fmt"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

// listLeftovers prints what a node with no volumes should not have: files on its disk, notes of mounts and of
// new volumes, mounts, and mount points.
const listLeftovers = `cd "$1"
	find . -mindepth 1 -maxdepth 1 ! -name .localpath ! -name lost+found
	find .localpath -mindepth 2
	find /var/lib/localpath-state -mindepth 2
	findmnt --list --noheadings --output TARGET | grep '^/var/lib/kubelet/.*kubernetes.io~csi' || true
	for point in /var/lib/kubelet/pods/*/volumes/kubernetes.io~csi/*/mount; do [ ! -e "$point" ] || echo "$point"; done`

// waitNothingLeft waits until the scenario has no PV, and its nodes, which have disks of their own, hold nothing for
// any volume.
func waitNothingLeft(s *harness.Scenario, nodes ...*harness.Node) {
	s.Eventually("the PVs to go", func() error {
		if pvs := s.PVs(); len(pvs) > 0 {
			return fmt.Errorf("%d are left, among them %s, which is %s", len(pvs), pvs[0].Name, pvs[0].Status.Phase)
		}
		return nil
	})
	for _, node := range nodes {
		s.Eventually(node.Name+" to be clear", func() error {
			if left := node.Run(listLeftovers, harness.DefaultDisk); left != "" {
				return fmt.Errorf("it has:\n%s", left)
			}
			return nil
		})
		waitNoLoops(s, node)
		for _, gauge := range []string{
			"reserved_bytes", "snapshot_bytes", "volumes", "pending_purges", "damaged_records",
		} {
			waitDriverMetric(s, node, "localpath_disk_"+gauge, 0)
		}
	}
}
