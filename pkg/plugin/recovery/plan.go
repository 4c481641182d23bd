package recovery

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/bind"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Action is what a recovery does with a volume.
type Action string

// The actions.
const (
	Rebind Action = "rebind" // its PV is replaced by one on the node that has it now
	Create Action = "create" // it gets a PV unless it has a Released one, and a claim unless one waits
	Finish Action = "finish" // its PV is right, and only its state or its old pods are not
	Skip   Action = "skip"
)

// Request says which volumes to look at, beside the cluster's Node. By default that is all of them.
type Request struct {
	// Names are of volumes, their ids, NODE:PATH, or claims in Namespace. One that fits a single volume chooses it over
	// other copies.
	Names         []string
	Namespace     string
	OnlyNamespace bool
}

// Plan has an item for each volume that no working PV leads to. Its JSON is the plugin's output: add fields, never
// change them.
type Plan struct {
	Items       []*Item                 `json:"items"`
	Snapshots   []*SnapshotItem         `json:"snapshots"`
	Unreachable []inventory.Unreachable `json:"unreachableNodes"`
	Warnings    []string                `json:"warnings"`

	state *clusterState
}

// Item is one volume on one node.
type Item struct {
	Name   string       `json:"name"` // NODE:PATH, or the path on a share, which tells it from every copy
	Volume string       `json:"volume"`
	ID     volume.ID    `json:"id"`
	Claim  volume.Claim `json:"claim,omitzero"`
	Node   string       `json:"node"` // empty on a share
	Size   int64        `json:"sizeBytes"`
	Action Action       `json:"action"`

	From         string   `json:"from,omitempty"` // the node that its PV names
	CreatesClaim bool     `json:"createsClaim,omitempty"`
	Pods         []Pod    `json:"pods,omitempty"`
	Reason       string   `json:"reason,omitempty"`
	Commands     []string `json:"commands,omitempty"` // that go with the reason
	Done         bool     `json:"done"`
	Error        string   `json:"error,omitempty"`

	record inventory.Record
	chosen bool // a person has named it, and so picked it over other copies
	// nodeChosen says that a person has named its node as the one that has the disk now.
	nodeChosen bool
	pv         *corev1.PersistentVolume
	create     *bind.Plan
}

// PlanRecovery compares the disks' records with the cluster, and changes nothing.
func PlanRecovery(ctx context.Context, c inventory.Cluster, r Request) (*Plan, error) {
	s, err := readCluster(ctx, c)
	if err != nil {
		return nil, err
	}
	if c.Node != "" && s.node(c.Node) == nil {
		return nil, fmt.Errorf("there is no node %q: name the one that has the disk now", c.Node)
	}
	items, err := s.pick(r, c.Node)
	if err != nil {
		return nil, err
	}
	p := &Plan{Items: []*Item{}, Unreachable: s.unreachable, Warnings: s.warnings(), state: s}
	for _, item := range items {
		s.decide(item)
		if item.Action != "" {
			p.Items = append(p.Items, item)
		}
	}
	slices.SortFunc(p.Items, func(a, b *Item) int {
		return cmp.Or(cmp.Compare(a.Claim.String(), b.Claim.String()), cmp.Compare(a.Name, b.Name))
	})
	if p.Snapshots, err = s.planSnapshots(ctx, r, c.Node, items); err != nil {
		return nil, err
	}
	return p, p.checkChoices()
}

func (s *clusterState) pick(r Request, node string) ([]*Item, error) {
	var all []*Item
	for _, v := range slices.Concat(s.records, s.standbys) {
		item := &Item{
			Name: v.Location(), Volume: v.PVName(), ID: v.ID, Claim: v.Claim, Node: v.Node, Size: v.Size, record: v,
			pv: s.byID[v.ID],
		}
		if item.pv != nil && item.pv.Spec.ClaimRef != nil {
			item.Claim = pvinfo.Claim(item.pv)
		}
		item.nodeChosen = node != "" && node == v.Node
		if node == "" || item.nodeChosen {
			all = append(all, item)
		}
	}
	if len(r.Names) == 0 {
		return slices.DeleteFunc(all, func(item *Item) bool {
			return r.OnlyNamespace && item.Claim.Namespace != r.Namespace
		}), nil
	}
	named := map[*Item]bool{}
	for _, word := range r.Names {
		found := slices.DeleteFunc(slices.Clone(all), func(item *Item) bool {
			return word != item.Name && word != item.Volume && word != string(item.ID) &&
				item.Claim != volume.Claim{Namespace: r.Namespace, Name: word}
		})
		if others := slices.DeleteFunc(slices.Clone(found), (*Item).isStandby); len(others) > 0 {
			found = others
		}
		current := slices.DeleteFunc(slices.Clone(found), func(item *Item) bool { return s.isAbandoned(item.record) })
		if len(current) > 0 {
			found = current
		}
		isSnapshot := slices.ContainsFunc(s.snapshots, func(v inventory.Record) bool { return namesSnapshot(word, v) })
		if len(found) == 0 && !isSnapshot {
			return nil, fmt.Errorf("no node that answered has a volume %q, or one of claim %s/%[1]s: "+
				"see `kubectl localpath recover --dry-run`", word, r.Namespace)
		}
		for _, item := range found {
			// A move's other end has the same claim and name, and may be on a node that has not come yet.
			exact := item.record.Moving == "" || word == item.Name || word == string(item.ID)
			named[item], item.chosen = true, item.chosen || len(found) == 1 && exact
		}
	}
	return slices.DeleteFunc(all, func(item *Item) bool { return !named[item] }), nil
}

// checkChoices refuses two chosen volumes that would be bound to one claim or PV.
func (p *Plan) checkChoices() error {
	taken := map[string]*Item{}
	for _, item := range p.Items {
		if item.Action == Skip {
			continue
		}
		keys := []string{"PV " + item.Volume}
		if item.Action == Create {
			keys = append(keys, "claim "+item.Claim.String())
		}
		for _, key := range keys {
			if other := taken[key]; other != nil {
				return fmt.Errorf("%s and %s are both for %s: name only one of them", other.Name, item.Name, key)
			}
			taken[key] = item
		}
	}
	return nil
}

// warnings tell of data that the plan cannot see.
func (s *clusterState) warnings() []string {
	warnings := []string{}
	for _, d := range s.disks {
		problems := strings.Join(d.Problems, " ")
		if (d.State == nodeapi.DiskOffline || len(d.Problems) > 0) && !slices.Contains(warnings, problems) {
			warnings = append(warnings, problems)
		}
	}
	found, stranded := map[volume.ID]bool{}, map[string]int{}
	for _, v := range s.records {
		found[v.ID] = true
	}
	for id, pv := range s.byID {
		if node, name := s.index.Node(pv); id != "" && !id.Shared() && node == nil && !found[id] {
			stranded[name]++
		}
	}
	for _, node := range slices.Sorted(maps.Keys(stranded)) {
		warnings = append(warnings,
			fmt.Sprintf("node %s is not in the cluster, and no disk in service has the data of %d of its PVs: "+
				"attach its disk to a node, or see `kubectl localpath forget %[1]s --dry-run`", node, stranded[node]))
	}
	return warnings
}

// Skipped counts the volumes that are left alone.
func (p *Plan) Skipped() (count int) {
	for _, item := range p.Items {
		if item.Action == Skip {
			count++
		}
	}
	return count
}

// Pending counts the volumes and snapshots that Apply would act on.
func (p *Plan) Pending() (count int) {
	for _, item := range p.Snapshots {
		if item.Action != Skip {
			count++
		}
	}
	return count + len(p.Items) - p.Skipped()
}
