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
	"sync"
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
	var silent []Unreachable
	for _, answer := range nodeexec.Ask[T](ctx, c.Nodes, names, c.Timeout, question) {
		if answer.Err != nil {
			silent = append(silent, unreachable(answer.Node, answer.Err))
		} else {
			answers[answer.Node] = answer.Value
		}
	}
	return answers, silent
}

func unreachable(node string, err error) Unreachable {
	cause := cmp.Or(errors.Unwrap(err), err) // without the node's name
	return Unreachable{node, cause.Error(), cause}
}

// driverNodes names every node that runs the driver or once did, or else the only one to look at.
func (c Cluster) driverNodes(ctx context.Context) (_ []string, all []corev1.Node, _ error) {
	drivers, err := c.Nodes.Drivers(ctx)
	if err != nil {
		return nil, nil, err
	}
	names := slices.Collect(maps.Keys(drivers))
	all, err = c.listNodes(ctx)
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
	return names, all, nil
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

// Disk is a disk of some node, or that node's view of a share.
type Disk struct {
	Node string `json:"node"`
	nodeapi.Disk
	Shared bool `json:"shared,omitempty"`
}

// collect makes one list of the nodes' answers to a question, in the order of the nodes' names. It can ask about the
// shares as well. A node that fails only at that counts as unreachable if no other can stand in for it.
func collect[Answer, T any](
	ctx context.Context, c Cluster, question string, shares bool, add func(items []T, node string, answer Answer) []T,
) (list List[T], shared Shared, _ error) {
	list = List[T]{Items: []T{}, Unreachable: []Unreachable{}}
	names, _, err := c.driverNodes(ctx)
	if err != nil {
		return list, shared, err
	}
	var asking sync.WaitGroup
	if shares {
		asking.Go(func() { shared = AskShared(ctx, c.Nodes, names, c.Timeout) })
	}
	answers, silent := ask[Answer](ctx, c, names, question)
	asking.Wait()
	list.Unreachable = append(list.Unreachable, silent...)
	for _, u := range shared.Unreachable {
		if _, answered := answers[u.Node]; answered && len(shared.ByNode) == 0 {
			list.Unreachable = append(list.Unreachable, aboutShares(u))
		}
	}
	for _, node := range slices.Sorted(maps.Keys(answers)) {
		list.Items = add(list.Items, node, answers[node])
	}
	return list, shared, ctx.Err()
}

func aboutShares(u Unreachable) Unreachable {
	u.Reason = "it does not tell of its shares: " + u.Reason
	return u
}

// seesShares is false if one node is looked at, since what lies on a share is no one node's.
func (c Cluster) seesShares() bool { return c.Node == "" }

func appendDisks(items []Disk, node string, disks []nodeapi.Disk) []Disk {
	for _, disk := range disks {
		items = append(items, Disk{Node: node, Disk: disk})
	}
	return items
}

// Disks lists the nodes' own disks.
func (c Cluster) Disks(ctx context.Context) (List[Disk], error) {
	list, _, err := collect(ctx, c, "disks", false, appendDisks)
	return list, err
}

// DisksAndShares is Disks with each node's view of each share.
func (c Cluster) DisksAndShares(ctx context.Context) (List[Disk], error) {
	list, shared, err := collect(ctx, c, "disks", true, appendDisks)
	for _, u := range shared.Unreachable {
		if !slices.ContainsFunc(list.Unreachable, func(listed Unreachable) bool { return listed.Node == u.Node }) {
			list.Unreachable = append(list.Unreachable, aboutShares(u))
		}
	}
	for node, answer := range shared.ByNode {
		for _, share := range answer.Shares {
			list.Items = append(list.Items, Disk{node, share.Disk, true})
		}
	}
	slices.SortStableFunc(list.Items, func(a, b Disk) int { return cmp.Compare(a.Node, b.Node) })
	return list, err
}

// Record is a volume as some node has it.
type Record struct {
	Node string // empty for a shared one
	nodeapi.Volume

	// These are for a shared one.
	Via       string   // a node that serves it
	MountedOn []string // each as its volume.TopologyValue
	Left      bool     // it is another cluster's, which has gone silent
	keeper    string
}

// Server is the node that takes the calls for a volume.
func (r Record) Server() string { return cmp.Or(r.Node, r.Via) }

// Location tells a volume from every copy: it is NODE:PATH, or the path alone on a share.
func (r Record) Location() string { return strings.TrimPrefix(r.Node+":"+r.Path, ":") }

// Records lists the volumes of the nodes and the shares, whether or not they have PVs.
func (c Cluster) Records(ctx context.Context) (List[Record], error) {
	list, shared, err := collect(ctx, c, "volumes", c.seesShares(),
		func(items []Record, node string, found nodeapi.Inventory) []Record {
			return appendRecords(items, node, found.Volumes)
		})
	list.Items = slices.Concat(list.Items, shared.Volumes(), shared.Left())
	return list, err
}

// Copies is Records with the whole copies that moves have brought and not put in service. It also gives the snapshots
// and the standbys.
func (c Cluster) Copies(ctx context.Context) (_ List[Record], snapshots, standbys []Record, _ error) {
	list, shared, err := collect(ctx, c, "volumes", c.seesShares(),
		func(items []Record, node string, found nodeapi.Inventory) []Record {
			snapshots = appendRecords(snapshots, node, found.Snapshots)
			standbys = appendRecords(standbys, node, standbysIn(found))
			whole := slices.DeleteFunc(found.Arriving, func(v nodeapi.Volume) bool {
				return v.Moving != volume.Arrived
			})
			return appendRecords(items, node, append(found.Volumes, whole...))
		})
	list.Items = slices.Concat(list.Items, shared.Volumes(), shared.Left())
	return list, slices.Concat(snapshots, shared.Snapshots(), shared.LeftSnapshots()), standbys, err
}

func appendRecords(records []Record, node string, volumes []nodeapi.Volume) []Record {
	for _, v := range volumes {
		records = append(records, Record{Node: node, Volume: v})
	}
	return records
}
