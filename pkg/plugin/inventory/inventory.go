// Package inventory lists what the nodes hold, beside what the cluster says of it: volumes, disks, trash and orphans.
// The JSON of its types is the plugin's output. Fields may be added, and are never renamed or removed.
package inventory

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/nodeexec"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Cluster has the clients through which a command reaches the API server and the nodes.
type Cluster struct {
	Kube    kubernetes.Interface
	API     *kube.Client // for what the driver shares with the plugin
	Nodes   nodeexec.Driver
	Timeout time.Duration // for a node's answer to a question
	Node    string        // if set, the only node to look at
}

// Moves are the cluster's moves.
func (c Cluster) Moves() movestore.Store { return movestore.New(c.API, v1alpha1.Namespace) }

// Replacements are the cluster's replacements of PVs.
func (c Cluster) Replacements() pvswap.Store { return pvswap.New(c.API, v1alpha1.Namespace) }

// List is what could be found, and the nodes that could not be asked.
type List[T any] struct {
	Items       []T           `json:"items"`
	Unreachable []Unreachable `json:"unreachableNodes"`
}

// Unreachable is a node that gave no answer.
type Unreachable struct {
	Node   string `json:"node"`
	Reason string `json:"reason"`
	Err    error  `json:"-"`
}

// ask gives the answers that came, by node.
func ask[T any](ctx context.Context, c Cluster, names []string, question string) (map[string]T, []Unreachable) {
	answers := map[string]T{}
	var unreachable []Unreachable
	for _, answer := range nodeexec.Ask[T](ctx, c.Nodes, names, c.Timeout, question) {
		if answer.Err != nil {
			cause := cmp.Or(errors.Unwrap(answer.Err), answer.Err) // without the node's name
			unreachable = append(unreachable, Unreachable{answer.Node, cause.Error(), cause})
		} else {
			answers[answer.Node] = answer.Value
		}
	}
	return answers, unreachable
}

// askAll asks every node that runs the driver or once did.
func askAll[T any](ctx context.Context, c Cluster, question string) (map[string]T, []Unreachable, error) {
	drivers, err := c.Nodes.Drivers(ctx)
	if err != nil {
		return nil, nil, err
	}
	names := slices.Collect(maps.Keys(drivers))
	all, err := c.listNodes(ctx)
	if err != nil {
		return nil, nil, err
	}
	for _, node := range all {
		if node.Labels[volume.TopologyKey] != "" && drivers[node.Name] == nil {
			names = append(names, node.Name)
		}
	}
	slices.Sort(names)
	switch {
	case len(names) == 0:
		return nil, nil, fmt.Errorf("no node runs the driver: install it, or see `kubectl get daemonset -n %s`",
			v1alpha1.Namespace)
	case c.Node != "" && !slices.Contains(names, c.Node):
		return nil, nil, fmt.Errorf("the driver has no node %q: its nodes are %s", c.Node, strings.Join(names, ", "))
	case c.Node != "":
		names = []string{c.Node}
	}
	answers, unreachable := ask[T](ctx, c, names, question)
	return answers, unreachable, ctx.Err()
}

// listNodes gives a user who may not list nodes the names of those with a driver's pod, if that much is allowed.
func (c Cluster) listNodes(ctx context.Context) ([]corev1.Node, error) {
	list, err := c.Kube.CoreV1().Nodes().List(ctx, metav1.ListOptions{})
	if err == nil {
		return list.Items, nil
	}
	if !apierrors.IsForbidden(err) {
		return nil, err
	}
	drivers, _ := c.Nodes.Drivers(ctx) // asking a node reports this
	var named []corev1.Node
	for name := range drivers {
		named = append(named, corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}})
	}
	return named, nil
}

// used is nil for a volume that its node has yet to measure, which must not pass for empty.
func used(v nodeapi.Volume) *int64 {
	if v.Unmeasured {
		return nil
	}
	return &v.Used
}

// Disk is a disk of some node.
type Disk struct {
	Node string `json:"node"`
	nodeapi.Disk
}

// collect makes one list of the nodes' answers to a question, in the order of the nodes' names.
func collect[Answer, T any](
	ctx context.Context, c Cluster, question string, add func(items []T, node string, answer Answer) []T,
) (List[T], error) {
	answers, unreachable, err := askAll[Answer](ctx, c, question)
	list := List[T]{Items: []T{}, Unreachable: append([]Unreachable{}, unreachable...)}
	for _, node := range slices.Sorted(maps.Keys(answers)) {
		list.Items = add(list.Items, node, answers[node])
	}
	return list, err
}

// Disks lists the nodes' disks.
func (c Cluster) Disks(ctx context.Context) (List[Disk], error) {
	return collect(ctx, c, "disks", func(items []Disk, node string, disks []nodeapi.Disk) []Disk {
		for _, disk := range disks {
			items = append(items, Disk{node, disk})
		}
		return items
	})
}

// Record is a volume as some node has it.
type Record struct {
	Node string
	nodeapi.Volume
}

// Records lists the nodes' volumes, whether or not they have PVs.
func (c Cluster) Records(ctx context.Context) (List[Record], error) {
	return collect(ctx, c, "volumes", func(items []Record, node string, found nodeapi.Inventory) []Record {
		return appendRecords(items, node, found.Volumes)
	})
}

// Copies is Records with the whole copies that moves have brought and not put in service. It also gives the snapshots
// and the standbys.
func (c Cluster) Copies(ctx context.Context) (volumes List[Record], snapshots, standbys []Record, err error) {
	volumes, err = collect(ctx, c, "volumes", func(items []Record, node string, found nodeapi.Inventory) []Record {
		snapshots = appendRecords(snapshots, node, found.Snapshots)
		standbys = appendRecords(standbys, node, standbysIn(found))
		whole := slices.DeleteFunc(found.Arriving, func(v nodeapi.Volume) bool { return v.Moving != volume.Arrived })
		return appendRecords(items, node, append(found.Volumes, whole...))
	})
	return volumes, snapshots, standbys, err
}

func appendRecords(records []Record, node string, volumes []nodeapi.Volume) []Record {
	for _, v := range volumes {
		records = append(records, Record{node, v})
	}
	return records
}
