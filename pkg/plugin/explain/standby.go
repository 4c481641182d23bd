package explain

import (
	"cmp"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// standby checks the protection of a claim whose node serves it, and says s of its standby.
func (e *explainer) standby(pv *corev1.PersistentVolume, chain *Chain, s *nodeapi.Standby) {
	claim := e.claimIn(chain)
	if claim == nil {
		return
	}
	policy := e.protection(claim)
	if policy.Problem != nil {
		e.add(Finding{
			Reason: InvalidProtection, Cause: fmt.Sprintf("A setting of claim %s has a mistake.", claim.Name),
			Details: []string{policy.Problem.Error()},
			Remedy:  "Correct it. Until then it has the value that gives up no data.",
		})
	}
	a, assigned := pvinfo.Assignment(pv)
	if chain.Standby = s; s == nil && !assigned && policy.Standby == 0 {
		return
	}
	if s = cmp.Or(s, &nodeapi.Standby{}); s.Stopped {
		e.add(writersStopped(chain))
	}
	switch {
	case !inventory.IsWhole(s):
		f := Finding{
			Reason: Unprotected, Cause: fmt.Sprintf("Claim %s works, and has no whole standby.", claim.Name),
			Details: quoted("The driver", cmp.Or(a.Problem, s.Problem)),
			Remedy:  "Mend what that names. A standby needs another node with room, on which the claim's pods can run.",
		}
		if len(f.Details) == 0 {
			f.Remedy = "Wait for its first copy to end."
		}
		e.add(f)
	case s.Late || s.Problem != "":
		f := Finding{
			Reason: StandbyLate,
			Cause:  fmt.Sprintf("The standby of claim %s, on node %s, is behind.", claim.Name, s.Node),
			Details: append(quoted("The node", s.Problem), fmt.Sprintf("The copy is %v old, and should be at most %v",
				time.Duration(s.AgeSeconds)*time.Second, time.Duration(s.MaxAgeSeconds)*time.Second)),
			Remedy: "Mend what that names, and it catches up by itself.",
		}
		if s.Problem == "" {
			f.Remedy = "Its rounds take long, or are spaced to keep pauses rare. If that lasts, ask for a greater age."
		}
		e.add(f)
	}
}

func writersStopped(chain *Chain) Finding {
	return Finding{
		Reason: WritersStopped, Cause: fmt.Sprintf("Node %s has frozen the pods of claim %s.", chain.Node, chain.Claim),
		Details: []string{"Its failover is auto, and the node reaches neither the API server nor the standby"},
		Remedy:  "Mend its network. The pods then go on by themselves, unless the claim has failed over.",
	}
}

// onDrain says what becomes of a claim whose pod waits for a cordoned node.
func (e *explainer) onDrain(name string) []string {
	all, _ := e.claims()
	claim := named(all, name)
	if action := e.protection(claim).OnDrain; action != volume.Stay {
		return append([]string{fmt.Sprintf("Its onDrain is %s, so it should leave the node by itself", action)},
			quoted("The controller", e.event(claim, volume.EventNotDrained))...)
	}
	return []string{"Its onDrain is stay. To have drains take it along: `" + e.annotate(name, "onDrain=move") + "`"}
}
