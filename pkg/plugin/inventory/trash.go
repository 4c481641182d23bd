package inventory

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Trashed is a deleted volume whose data some node or share keeps.
type Trashed struct {
	Name    string         `json:"name"`
	Claim   volume.Claim   `json:"claim,omitzero"`
	Node    string         `json:"node"` // empty on a share
	ID      volume.ID      `json:"id"`
	Path    string         `json:"path"` // where it was
	Backend volume.Backend `json:"backend"`
	Size    int64          `json:"sizeBytes"`
	Used    *int64         `json:"usedBytes,omitempty"`
	Deleted time.Time      `json:"deleted"`
	Expires time.Time      `json:"expires,omitzero"`     // zero is never
	Spare   bool           `json:"leftByMove,omitempty"` // so it lacks what was written since
	// Diverged is set for a volume whose place a failover has taken. It may hold writes that no other copy has.
	Diverged bool `json:"diverged,omitempty"`
	// Replaced is set for data whose place a revert or a restore has taken.
	Replaced *volume.Replaced `json:"replaced,omitempty"`

	Record Record `json:"-"`
}

// How says how it came to be in the trash.
func (t Trashed) How() string {
	switch {
	case t.Replaced != nil:
		return "replaced"
	case t.Diverged:
		return "left by a failover"
	case t.Spare:
		return "left by a move"
	}
	return "deleted"
}

// Trash lists what was deleted from a namespace, or with an empty one from any. The latest is last.
func (c Cluster) Trash(ctx context.Context, namespace string) (List[Trashed], error) {
	list, shared, err := collect(ctx, c, "trash", c.seesShares(),
		func(items []Trashed, node string, trash []nodeapi.Trashed) []Trashed {
			for _, t := range trash {
				if namespace == "" || t.Claim.Namespace == namespace {
					items = append(items, newTrashed(Record{Node: node, Volume: t.Volume}, t))
				}
			}
			return items
		})
	list.Items = append(list.Items, shared.Trash(namespace)...)
	sortTrash(list.Items)
	return list, err
}

func newTrashed(r Record, t nodeapi.Trashed) Trashed {
	return Trashed{
		Name: t.Name, Claim: t.Claim, Node: r.Node, ID: t.ID, Path: t.Path, Backend: t.Backend, Size: t.Size,
		Used: used(t.Volume), Deleted: t.Since.UTC(), Expires: t.Expires.UTC(), Spare: t.Spare,
		Diverged: t.Diverged, Replaced: t.Replaced, Record: r,
	}
}

func sortTrash(items []Trashed) {
	slices.SortFunc(items, func(a, b Trashed) int {
		return cmp.Or(a.Deleted.Compare(b.Deleted), cmp.Compare(a.ID, b.ID))
	})
}

// IsNamed reports whether a user's word means a volume: its name, its id, or its claim's name in this namespace.
func IsNamed(v nodeapi.Volume, namespace, word string) bool {
	return word == v.Name || word == string(v.ID) || v.Claim == volume.Claim{Namespace: namespace, Name: word}
}

// NotInTrashError says that no node which answered has such a volume in its trash.
type NotInTrashError struct {
	namespace, word string
	unreachable     []Unreachable
}

func (e *NotInTrashError) Error() string {
	return fmt.Sprintf("the trash has no volume %q, and none of claim %s/%s: see `kubectl localpath trash list -A`%s",
		e.word, e.namespace, e.word, describeUnreachable(e.unreachable))
}

func describeUnreachable(unreachable []Unreachable) (text string) {
	for _, u := range unreachable {
		text += fmt.Sprintf("\nnode %s is unreachable: %s", u.Node, u.Reason)
	}
	return text
}

// Pick finds the one volume in the trash that a user's word means.
func Pick(trash List[Trashed], namespace, word string) (Trashed, error) {
	found := slices.DeleteFunc(slices.Clone(trash.Items), func(t Trashed) bool {
		return !IsNamed(t.Record.Volume, namespace, word)
	})
	staleForClaim := func(t Trashed) bool { return t.Spare && !t.Diverged && word != t.Name && word != string(t.ID) }
	if i := slices.IndexFunc(found, staleForClaim); i >= 0 {
		stale := found[i]
		found = slices.DeleteFunc(found, staleForClaim)
		if len(found) == 0 {
			return Trashed{}, fmt.Errorf("the trash has only the copy that a move of claim %s left at %s, which lacks "+
				"all later writes: if you mean that, name %s", stale.Claim,
				stale.Deleted.Format(time.RFC3339), stale.ID)
		}
	}
	switch {
	case len(found) == 0:
		return Trashed{}, &NotInTrashError{namespace, word, trash.Unreachable}
	case len(found) > 1:
		var choices strings.Builder
		for _, t := range found {
			fmt.Fprintf(&choices, "\n  %s (on %s, %s %s)", t.ID, cmp.Or(t.Node, Place("")), t.How(),
				t.Deleted.Format(time.RFC3339))
		}
		return Trashed{}, fmt.Errorf("%q fits %d volumes in the trash: name one of these%s", word, len(found), &choices)
	case len(trash.Unreachable) > 0 && word != found[0].Name && word != string(found[0].ID):
		return Trashed{}, fmt.Errorf("claim %s may have another volume in the trash of a node that did not answer: "+
			"if you mean %s, name that%s",
			found[0].Claim, found[0].Name, describeUnreachable(trash.Unreachable))
	}
	return found[0], nil
}

// Purge erases a volume in the trash. The node refuses one that has been restored meanwhile.
func (c Cluster) Purge(ctx context.Context, t Trashed) error {
	return c.Nodes.Run(ctx, t.Record.Server(), nil, nil, "purge", string(t.ID))
}
