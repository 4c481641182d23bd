// Package moveplan gives package placement what it needs from a consumer's machine, and paces a plan's steps.
package moveplan

import (
	"context"
	"fmt"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/kube/placement"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Make plans a request for the cluster as it is now.
func Make(ctx context.Context, c inventory.Cluster, r placement.Request) (*placement.Plan, error) {
	objects, err := read(ctx, c)
	if err != nil {
		return nil, err
	}
	return placement.Make(ctx, objects, nodes{c}, r)
}

// Recheck plans a Planned step again, for the cluster as it is now.
func Recheck(ctx context.Context, c inventory.Cluster, step *placement.Step) error {
	objects, err := read(ctx, c)
	if err != nil {
		return err
	}
	return step.Recheck(ctx, objects, nodes{c})
}

func read(ctx context.Context, c inventory.Cluster) (placement.Objects, error) {
	objects, err := placement.Read(ctx, c.API, c.Moves())
	if err == nil {
		_, err = c.Nodes.Drivers(ctx) // a user who may not reach the nodes hears that once
	}
	return objects, err
}

type nodes struct{ inventory.Cluster }

func (n nodes) Volumes(ctx context.Context, node string) (found nodeapi.Inventory, err error) {
	err = n.ask(ctx, node, nil, &found, "volumes")
	return found, err
}

func (n nodes) Capacity(
	ctx context.Context, node string, kinds []nodeapi.VolumeKind,
) (offers []nodeapi.KindCapacity, err error) {
	err = n.ask(ctx, node, kinds, &offers, "offers")
	return offers, err
}

func (n nodes) ask(ctx context.Context, node string, input, answer any, command string) error {
	ctx, cancel := context.WithTimeoutCause(ctx, n.Timeout, fmt.Errorf("no answer within %v", n.Timeout))
	defer cancel()
	return n.Nodes.Run(ctx, node, input, answer, command)
}

// ReadOutcome learns from the PVs how a move ended that has been deleted.
func ReadOutcome(ctx context.Context, c inventory.Cluster, step *placement.Step) error {
	state := placement.Moved
	for _, v := range step.Volumes {
		pv, err := c.Kube.CoreV1().PersistentVolumes().Get(ctx, v.Name, metav1.GetOptions{})
		if err != nil {
			return fmt.Errorf("%s has been deleted, and its outcome is unknown: %w", step.Move, err)
		}
		if pvinfo.PinnedTo(pv) != volume.TopologyValue(step.To) {
			state = placement.Undone
		}
	}
	step.State, step.Waiting = state, ""
	if state == placement.Undone && len(step.Reasons) == 0 {
		step.Reasons = []string{"the claim's events say why"}
	}
	return nil
}
