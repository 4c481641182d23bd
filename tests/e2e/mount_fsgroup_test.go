//go:build e2e

package e2e

import (
	"testing"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

// These scripts take the volume's path.
const (
	makeDatabase  = `cd "$1"; echo log >log; umask 077; mkdir db; echo secret >db/key`
	databaseModes = `cd "$1"; stat -c %a db db/key log | xargs`
)

func TestFSGroupLeavesADatabaseItsModes(t *testing.T) {
	t.Parallel()
	for _, class := range []string{harness.ShippedClass, harness.SizedClass} {
		t.Run(class, func(t *testing.T) {
			s := parallel(t)
			s.CreateClaim("data", harness.Class(class))
			s.RunPod("first", harness.Mount("data"), user(1000, new(int64(2000))))
			s.Exec("first", makeDatabase, "/data")
			modes := s.Exec("first", databaseModes, "/data")

			s.RunPod("same", harness.Mount("data"), user(1000, new(int64(2000))))
			equal(t, "the modes for the next pod", s.Exec("same", databaseModes, "/data"), modes)

			s.RunPod("regrouped", harness.Mount("data"), user(1000, new(int64(3000))))
			equal(t, "the modes under another fsGroup", s.Exec("regrouped", databaseModes, "/data"), modes)
			equal(t, "the key's group", s.Exec("regrouped", "stat -c %g /data/db/key"), "3000")

			s.RunPod("other", harness.Mount("data"), user(1001, new(int64(4000))))
			equal(t, "what another user reads", s.Exec("other", "echo more >>/data/log; cat /data/db/key"), "secret")
		})
	}
}
