// Package history lists, makes and checks a claim's backups and scheduled snapshots, and takes a claim back to one.
// The JSON of its types is the plugin's output. Fields may be added, and are never renamed or removed.
package history

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/backup"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/nodeexec"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	listTimeout   = 10 * time.Minute // a large bucket takes far longer than a node's own answers
	parallelLists = 16
	readersToTry  = 3
)

// Client reaches the nodes that keep the points.
type Client struct {
	inventory.Cluster
	Streamer backup.Streamer
}

// Point is a backup or a scheduled snapshot.
type Point struct {
	volume.Point
	OtherCluster bool `json:"otherCluster,omitempty"` // another cluster made it
}

// Listing is the points that could be found, by claim and then the oldest first.
type Listing struct {
	inventory.List[Point]
	Problems []Problem `json:"problems,omitempty"`
	Warnings []string  `json:"warnings,omitempty"` // one for each point that alone cannot be read
}

// Problem says why the points of a claim could not be listed.
type Problem struct {
	Claim   volume.Claim `json:"claim"`
	Problem string       `json:"problem"`
}

// holding is one claim's points, and where they were listed.
type holding struct {
	nodeapi.Points
	backup.Source // with no ID for backups, or if the node was asked for a namespace
}

// List finds the points of a claim. One with no name stands for its namespace, and an empty one for all.
func (c Client) List(ctx context.Context, k volume.Keeping, claim volume.Claim) (Listing, error) {
	found, unreachable, err := c.holdings(ctx, k, claim)
	if err != nil {
		return Listing{}, err
	}
	var list Listing
	list.Items, list.Unreachable = []Point{}, append([]inventory.Unreachable{}, unreachable...)
	list.Warnings = damageOf(k, found)
	here := c.clusterID(ctx)
	for _, h := range found {
		for _, p := range h.Points.Points {
			list.Items = append(list.Items, mark(p, here))
		}
		if h.Problem != "" {
			list.Problems = append(list.Problems, Problem{h.Claim, h.Problem})
		}
	}
	return list, nil
}

// clusterID is empty for a user who may not read it.
func (c Client) clusterID(ctx context.Context) string {
	system, err := c.Kube.CoreV1().Namespaces().Get(ctx, metav1.NamespaceSystem, metav1.GetOptions{})
	if err != nil {
		return ""
	}
	return string(system.UID)
}

func mark(p volume.Point, here string) Point {
	p.Time = p.Time.UTC()
	return Point{p, here != "" && p.Cluster != "" && p.Cluster != here}
}

func (c Client) holdings(
	ctx context.Context, k volume.Keeping, claim volume.Claim,
) (found []holding, unreachable []inventory.Unreachable, err error) {
	switch {
	case k == volume.Backups:
		found, err = c.backups(ctx, claim)
	case claim.Name == "":
		found, unreachable, err = c.snapshotsIn(ctx, claim.Namespace)
	default:
		var source backup.Source
		if source, err = c.source(ctx, k, claim); err == nil {
			found, err = c.ask(ctx, source.Node, query(k, claim, source.ID))
		}
	}
	slices.SortStableFunc(found, func(a, b holding) int {
		return cmp.Or(cmp.Compare(a.Claim.Namespace, b.Claim.Namespace), cmp.Compare(a.Claim.Name, b.Claim.Name))
	})
	return found, unreachable, err
}

func query(k volume.Keeping, claim volume.Claim, id volume.ID) nodeapi.PointsQuery {
	if k == volume.Backups {
		id = ""
	}
	return nodeapi.PointsQuery{Keeping: k, Claim: claim, Volume: id}
}

func (c Client) ask(ctx context.Context, node string, q nodeapi.PointsQuery) (found []holding, err error) {
	var answer []nodeapi.Points
	if err := nodeexec.RunWithin(ctx, c.Nodes, listTimeout, node, q, &answer, "points"); err != nil {
		return nil, err
	}
	for _, points := range answer {
		volume.SortPoints(points.Points)
		found = append(found, holding{points, backup.Source{Node: node, ID: q.Volume}})
	}
	return found, nil
}

// backups turns to another node if one cannot be reached, since that is when backups are needed.
func (c Client) backups(ctx context.Context, claim volume.Claim) (found []holding, err error) {
	readers, err := c.readers(ctx, claim)
	if err != nil {
		return nil, err
	}
	for _, node := range readers[:min(len(readers), readersToTry)] {
		found, err = c.ask(ctx, node, query(volume.Backups, claim, ""))
		if _, refused := errors.AsType[*nodeexec.RefusalError](err); err == nil || refused || ctx.Err() != nil {
			break
		}
	}
	return found, err
}

// readers lists the nodes that can read a claim's backups: the ready ones first, and of those its own.
func (c Client) readers(ctx context.Context, claim volume.Claim) ([]string, error) {
	if c.Node != "" {
		return []string{c.Node}, nil
	}
	drivers, err := c.Nodes.Drivers(ctx)
	if err != nil {
		return nil, err
	}
	names := slices.DeleteFunc(slices.Sorted(maps.Keys(drivers)), func(node string) bool {
		return !nodeexec.IsRunning(drivers[node])
	})
	if len(names) == 0 {
		return nil, fmt.Errorf("no node runs the driver: install it, or see `kubectl get daemonset -n %s`",
			v1alpha1.Namespace)
	}
	rank := map[string]int{}
	if claim.Name != "" {
		if source, err := backup.Find(ctx, c.Cluster, claim); err == nil {
			rank[source.Node] = -1
		}
	}
	if all, err := c.Kube.CoreV1().Nodes().List(ctx, metav1.ListOptions{}); err == nil {
		for i := range all.Items {
			if !schedule.Ready(&all.Items[i]) {
				rank[all.Items[i].Name] = 1
			}
		}
	}
	slices.SortStableFunc(names, func(a, b string) int { return cmp.Compare(rank[a], rank[b]) })
	return names, nil
}

// snapshotsIn asks the nodes that have volumes of a namespace.
func (c Client) snapshotsIn(ctx context.Context, namespace string) ([]holding, []inventory.Unreachable, error) {
	volumes, err := c.Volumes(ctx, namespace)
	if err != nil {
		return nil, nil, err
	}
	var names []string
	for _, v := range volumes.Items {
		if v.Health != inventory.Unknown && !v.ID.Shared() && !slices.Contains(names, v.Node) {
			names = append(names, v.Node)
		}
	}
	answers, failures := make([][]holding, len(names)), make([]error, len(names))
	var calls errgroup.Group
	calls.SetLimit(parallelLists)
	for i, node := range names {
		calls.Go(func() error {
			answers[i], failures[i] = c.ask(ctx, node, query(volume.Snapshots, volume.Claim{Namespace: namespace}, ""))
			return nil
		})
	}
	_ = calls.Wait() // each failure is in its place
	for i, err := range failures {
		if err != nil {
			cause := cmp.Or(errors.Unwrap(err), err) // without the node's name
			volumes.Unreachable = append(volumes.Unreachable,
				inventory.Unreachable{Node: names[i], Reason: cause.Error(), Err: cause})
		}
	}
	return slices.Concat(answers...), volumes.Unreachable, ctx.Err()
}

// damageOf gives a warning for each point that a node has had to leave out.
func damageOf(k volume.Keeping, found []holding) (warnings []string) {
	for _, h := range found {
		for _, damage := range h.Damage {
			warnings = append(warnings, fmt.Sprintf("a %s of claim %s cannot be read, and may be its newest: %s",
				k, h.Claim, damage))
		}
	}
	return warnings
}

// pointsOf gives the points in a node's answer about one claim. A repository that cannot be read is an error.
func pointsOf(k volume.Keeping, found []holding) (points []volume.Point, err error) {
	for _, h := range found {
		if h.Problem != "" {
			return nil, fmt.Errorf("the %ss of claim %s cannot be read: %s", k, h.Claim, h.Problem)
		}
		points = append(points, h.Points.Points...)
	}
	return points, nil
}
