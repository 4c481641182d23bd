//go:build e2e

package e2e

import (
	"testing"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

func TestSnapshotOfACommittingPostgresRestores(t *testing.T) {
	t.Parallel()
	for backend, class := range map[string]string{"dir": harness.ShippedClass, "image": harness.SizedClass} {
		t.Run(backend, func(t *testing.T) {
			s := parallel(t)
			node := s.SharedNodes(1)[0]
			s.CreateClaim("live", harness.Class(class), harness.Size("256Mi"))
			live := s.RunPostgres("live", harness.On(node))
			equal(t, "the backend", s.WaitVolume("live").PV.Spec.CSI.VolumeAttributes["backend"], backend)
			started := live.Query("select pg_postmaster_start_time()")

			commits := live.StartCommitting()
			before := commits.WaitMore(200)
			s.TakeSnapshot("instant", "live")
			ready := commits.Acknowledged()
			commits.WaitMore(50)
			live.Check(commits.Stop())
			equal(t, "the start of the source's server", live.Query("select pg_postmaster_start_time()"), started)

			s.CreateClaim("restored", harness.Class(class), harness.Size("256Mi"), harness.FromSnapshot("instant"))
			rows := s.RunPostgres("restored", harness.On(node)).Check(before)
			if rows > ready+1 { // one commit may have been under way
				t.Fatalf("the snapshot has %d rows, and was ready at row %d", rows, ready)
			}
			t.Logf("asked for at row %d, holds %d, ready at %d", before, rows, ready)
		})
	}
}
