package explain

import (
	"fmt"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// scheduled reports backups, or scheduled snapshots, that fail or are late.
func (e *explainer) scheduled(chain *Chain, k volume.Keeping, s *nodeapi.Scheduled, failed, late Reason) {
	if s == nil || s.Problem == "" && !s.Late {
		return
	}
	whose, last := "PV "+chain.Volume, "It has no good one yet"
	if chain.Claim != "" {
		whose = "claim " + chain.Claim
	}
	if !s.Last.IsZero() {
		last = "The last good one is of " + s.Last.UTC().Format(time.RFC3339)
	}
	f := Finding{
		Reason: late, Cause: fmt.Sprintf("The %s of %s is late.", k, whose),
		Details: append(quoted("The node", s.Problem), last, "Its schedule is "+s.Schedule),
		Remedy:  "Its node may have been off, or busy with others. It catches up by itself.",
	}
	switch {
	case s.Problem != "":
		f.Reason, f.Cause = failed, fmt.Sprintf("The %ss of %s are failing.", k, whose)
		f.Remedy = "Mend what that names."
	case s.Running:
		f.Remedy = "One is being made now."
	}
	if chain.Claim != "" && !s.Running {
		f.Remedy += " To make one now:"
		f.Command = e.kubectl("localpath %s %s", k, chain.Claim)
	}
	e.add(f)
}
