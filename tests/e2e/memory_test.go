//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"testing"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

func TestDisksInMemory(t *testing.T) {
	s := parallel(t)
	// A node's /run is a tmpfs, and is empty after each boot.
	const accident, purpose, configFile = "/run/accident", "/run/purpose", "/var/config.json"
	node := s.NewNode(harness.NodeConfig{})
	configure := func(memoryDisks string) {
		s.Must(os.WriteFile(node.File(configFile),
			fmt.Appendf(nil, `{"nodePathMap": [{"node": %q, "paths": [%q, %q]}], "memoryDisks": [%s]}`,
				node.Name, accident, purpose, memoryDisks), 0o644))
	}
	on := func(disk string) harness.ClaimOption {
		return harness.Class(s.CreateClass(harness.Parameters(map[string]string{"nodePath": disk})))
	}
	admin, tenant, onAccident, onPurpose := asAdmin(t, s), asTenant(t, s), on(accident), on(purpose)
	configure("")
	node.SetDiskFlags("--config=/host"+configFile, "--memory-disk="+purpose)
	node.Boot()
	node.WaitDriver()

	s.CreateClaim("data", onAccident)
	s.CreatePod("data", harness.Mount("data"), harness.On(node))
	lost := fill(s, "lost", node, onPurpose)
	words := []string{accident, "in memory (tmpfs)", "memoryDisks"}
	s.WaitEvent("data", "DiskUnfit", words...)
	admin.explains("pod/data", "DiskUnfit", words...)
	tenant.explains("pvc/data", "DiskUnfit", words...)
	contains(t, "the list of disks", admin.run("disks", "--node", node.Name), "unfit")
	contains(t, "the Node's events", kubectl(s, "describe", "node", node.Name), "DiskUnfit")

	// With the setting the claim binds. Without it again, it is as one from a release that made no such check.
	configure(fmt.Sprintf("%q", accident))
	s.WaitRunning("data")
	configure("")
	s.WaitEvent("data", "DataAtRisk", words...)
	admin.explains("pod/data", "DataAtRisk", words...)
	tenant.explains("pvc/data", "DataAtRisk", words...)
	contains(t, "the list of volumes", admin.run("volumes"), "at-risk")
	s.Exec("data", "echo saved >/data/file")
	contains(t, "the export", admin.shell(`kubectl localpath export data -n "$1" | tar -xOf -`, s.Namespace), "saved")

	node.Kill()
	node.Boot()
	s.WaitEvent("lost", "FailedMount", "kept in memory", "delete its claim")
	fill(s, "new", node, onPurpose)
	admin.explains("pvc/lost", "DataMissing", "in memory")
	erase(s, "lost", lost)
}
