// Package placement decides which volumes move together and where to, and refuses what would leave a pod unable to run.
// It changes nothing. The JSON of its types is the plugin's output: fields may be added, and are never renamed or
// removed.
package placement

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Request names claims, or a node to empty.
type Request struct {
	Claims []volume.Claim
	From   string
	To     string // empty leaves the choice to the plan
	Force  bool   // stop pods that nothing would make again

	pvNames []string // in place of claims
}

// State is how far a Step is.
type State string

// A plan has the first four, and Moved for a move that ended while nobody watched.
const (
	Planned   State = "planned"
	Refused   State = "refused"
	Unchanged State = "unchanged" // it is on the destination already
	Moving    State = "moving"
	Moved     State = "moved"
	Undone    State = "undone" // it was rolled back
)

// Plan is the steps in their order. Each counts on those before it.
type Plan struct {
	Steps []*Step
	Notes []string // about a node that is emptied
}

// Step is one move: volumes that leave one node together.
type Step struct {
	State    State    `json:"state"`
	Move     string   `json:"move,omitempty"` // once it has begun
	From     string   `json:"from"`
	To       string   `json:"to,omitempty"`
	Volumes  []Volume `json:"volumes"`
	Pods     []string `json:"pods,omitempty"` // that it stops, as NAMESPACE/NAME
	Reasons  []string `json:"reasons,omitempty"`
	Warnings []string `json:"warnings,omitempty"`

	Copied          int64   `json:"copiedBytes,omitempty"`
	Total           int64   `json:"totalBytes,omitempty"`
	Waiting         string  `json:"waiting,omitempty"`
	DowntimeSeconds float64 `json:"downtimeSeconds,omitempty"`

	force bool
	pvs   []*corev1.PersistentVolume
}

// Volume is one PV of a Step.
type Volume struct {
	Name  string       `json:"name"`
	Claim volume.Claim `json:"claim,omitzero"` // that it is bound to
	Used  *int64       `json:"usedBytes,omitempty"`
}

func (v Volume) String() string {
	if v.Claim == (volume.Claim{}) {
		return "pv/" + v.Name
	}
	return v.Claim.String()
}

// Make plans a request. What cannot move is a Refused step, and no error. With nil for nodes, it checks nothing that
// only a node's driver knows, such as room.
func Make(ctx context.Context, objects Objects, nodes Nodes, r Request) (*Plan, error) {
	s, err := newPlanner(objects, r)
	if err != nil {
		return nil, err
	}
	groups, err := s.groups()
	if err != nil {
		return nil, err
	}
	if nodes != nil {
		if err := s.askNodes(ctx, nodes, groups); err != nil {
			return nil, err
		}
	}
	return &Plan{Steps: s.place(groups), Notes: s.notes()}, nil
}

// Recheck plans a Planned step again, for the cluster as it is now. It then differs only if it should not begin.
func (step *Step) Recheck(ctx context.Context, objects Objects, nodes Nodes) error {
	r := Request{To: step.To, Force: step.force}
	for _, v := range step.Volumes {
		r.pvNames = append(r.pvNames, v.Name)
	}
	plan, err := Make(ctx, objects, nodes, r)
	if err != nil {
		return err
	}
	for _, now := range plan.Steps {
		if slices.EqualFunc(now.Volumes, step.Volumes, func(a, b Volume) bool {
			return a.Name == b.Name && a.Claim == b.Claim
		}) {
			*step = *now
			return nil
		}
	}
	step.State, step.Reasons = Refused, []string{
		"its claims or their pods have changed since the plan was made: run the command again",
	}
	return nil
}

// Spec is the move that a Planned step asks for.
func (step *Step) Spec(bytesPerSecond int64) movestore.Spec {
	return movestore.Spec{
		From: step.From, To: step.To, Volumes: step.pvs, BytesPerSecond: bytesPerSecond, Force: step.force,
	}
}

// Of describes a move that has begun.
func Of(status movestore.Summary) *Step {
	step := &Step{From: status.From, To: status.To}
	for i, pv := range status.PVs {
		step.Volumes = append(step.Volumes, Volume{Name: pv, Claim: status.Claims[i]})
	}
	if step.Volumes == nil { // it has not been planned
		for _, claim := range status.Requested {
			step.Volumes = append(step.Volumes, Volume{Claim: claim})
		}
	}
	step.Follow(status)
	return step
}

// Follow takes in how the step's move is now.
func (step *Step) Follow(status movestore.Summary) {
	step.State, step.Move, step.Reasons = Moving, status.Name, nil
	step.Copied, step.Total, step.Waiting, step.DowntimeSeconds = status.Bytes, status.Total, status.Waiting,
		status.Downtime.Seconds()
	switch {
	case status.Moved:
		step.State = Moved
	case status.Ended():
		step.State = Undone
	}
	if status.Reason != "" {
		step.Reasons = []string{status.Reason}
	}
	if status.Note != "" && !slices.Contains(step.Warnings, status.Note) {
		step.Warnings = append(step.Warnings, status.Note)
	}
}
