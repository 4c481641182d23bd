package history

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/backup"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const passOnly = "pass --only to take this claim back alone"

// member is a bound claim with its points.
type member struct {
	backup.Source
	points []volume.Point
	damage []string
}

// grouper finds the points that go back together. It asks about each claim once.
type grouper struct {
	Client
	Request
	keeping volume.Keeping
	members map[string]member
}

// incompleteError says that a claim lacks its point of a group.
type incompleteError struct{ error }

// PlanPoint plans to take a claim back to a point, with the claims that were captured with it. It changes nothing.
func (c Client) PlanPoint(ctx context.Context, r Request, k volume.Keeping, choice Choice) (*Plan, error) {
	source, err := c.source(ctx, k, r.Claim)
	if err != nil {
		return nil, err
	}
	g := grouper{c, r, k, map[string]member{}}
	own, err := g.read(ctx, r.Claim, source)
	if err != nil {
		return nil, err
	}
	point, err := choice.pick(k, r.Claim, own.points)
	if err != nil {
		return nil, err
	}
	p := &Plan{Source: string(k), Node: source.Node, Warnings: own.damage, client: c, request: r}
	p.Warnings = append(p.Warnings, choice.noteEarlierVolume(point, own.points)...)
	p.Items, err = g.items(ctx, point)
	if _, incomplete := errors.AsType[incompleteError](err); incomplete && choice.newest() {
		if older, items := g.newestComplete(ctx, own.points); items != nil {
			p.Warnings = append(p.Warnings, fmt.Sprintf("the newest %s, %s of %s, is passed over, since not all "+
				"claims that were captured with it have theirs", k, point.ShortID(), Stamp(point.Time)))
			point, p.Items, err = older, items, nil
		}
	}
	if err != nil {
		return nil, err
	}
	p.Time, p.OtherCluster = point.Time, mark(point, c.clusterID(ctx)).OtherCluster
	return p.finish(ctx)
}

// newestComplete gives no items if there is none, or if something other than a missing point is in the way.
func (g grouper) newestComplete(ctx context.Context, points []volume.Point) (volume.Point, []Item) {
	for _, point := range slices.Backward(points) {
		items, err := g.items(ctx, point)
		if _, incomplete := errors.AsType[incompleteError](err); !incomplete {
			return point, items
		}
	}
	return volume.Point{}, nil
}

func (g grouper) read(ctx context.Context, claim volume.Claim, source backup.Source) (member, error) {
	found, err := g.ask(ctx, source.Node, query(g.keeping, claim, source.ID))
	if err != nil {
		return member{}, err
	}
	points, err := pointsOf(g.keeping, found)
	if err != nil {
		return member{}, err
	}
	g.members[claim.Name] = member{source, points, damageOf(g.keeping, found)}
	return g.members[claim.Name], nil
}

func (g grouper) sibling(ctx context.Context, claim volume.Claim) (member, error) {
	if known, asked := g.members[claim.Name]; asked {
		return known, nil
	}
	source, err := backup.Find(ctx, g.Cluster, claim)
	if err != nil {
		return member{}, err
	}
	if source.ID.Shared() || g.members[g.Claim.Name].ID.Shared() {
		return member{}, errors.New("a shared claim goes back only by itself: give both a class on one node's disk")
	}
	if node := g.members[g.Claim.Name].Node; source.Node != node {
		return member{}, fmt.Errorf("claim %s is on node %s: move it to node %s", claim, source.Node, node)
	}
	return g.read(ctx, claim, source)
}

// items gives the claim's own point, and those of its group.
func (g grouper) items(ctx context.Context, point volume.Point) ([]Item, error) {
	items := []Item{g.item(g.Claim, point)}
	if g.Only {
		return items, nil
	}
	for _, name := range Siblings(point, g.Claim) {
		claim := volume.Claim{Namespace: g.Claim.Namespace, Name: name}
		together := fmt.Sprintf("claim %s was captured together with %s at %s", g.Claim, name, Stamp(point.Time))
		other, err := g.sibling(ctx, claim)
		if err != nil {
			return nil, fmt.Errorf("%s, and %w; or %s", together, err, passOnly)
		}
		i := slices.IndexFunc(other.points, func(p volume.Point) bool { return p.Time.Equal(point.Time) })
		if i < 0 {
			return nil, incompleteError{fmt.Errorf("%s, and that has no %s of the instant: pick another, or %s",
				together, g.keeping, passOnly)}
		}
		items = append(items, g.item(claim, other.points[i]))
	}
	return items, nil
}

func (g grouper) item(claim volume.Claim, point volume.Point) Item {
	replacement := nodeapi.Replacement{Volume: g.members[claim.Name].ID}
	if g.keeping == volume.Backups {
		replacement.Backup = point.ID
	} else {
		replacement.Snapshot = point.ID
	}
	return Item{Claim: claim, From: point.ID, replacement: replacement}
}

// Siblings names the other claims that were captured with a claim's point.
func Siblings(point volume.Point, claim volume.Claim) []string {
	names := slices.Compact(slices.Sorted(slices.Values(point.Group)))
	return slices.DeleteFunc(names, func(name string) bool { return name == claim.Name })
}
