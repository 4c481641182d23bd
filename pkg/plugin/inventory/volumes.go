package inventory

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// The values of Volume.Health.
const (
	Healthy     = "ok"
	AtRisk      = "at-risk"     // it is on an unfit disk
	Unreserved  = "unreserved"  // its disk no longer keeps the room of its hard size
	Unavailable = "unavailable" // its node says that it cannot be mounted
	Unknown     = "unreachable" // its node did not answer
)

// Volume is one of the driver's PVs, and what its node says of it.
type Volume struct {
	Name       string                       `json:"name"`
	Claim      volume.Claim                 `json:"claim,omitzero"`
	Phase      corev1.PersistentVolumePhase `json:"phase"`
	Class      string                       `json:"storageClass"`
	Node       string                       `json:"node"` // empty for a shared one
	ID         volume.ID                    `json:"id"`
	Path       string                       `json:"path"`
	Backend    volume.Backend               `json:"backend"`
	Size       int64                        `json:"sizeBytes"`
	Used       *int64                       `json:"usedBytes,omitempty"` // nil when it is not known
	UsedInodes *int64                       `json:"usedInodes,omitempty"`
	Created    time.Time                    `json:"created"`
	Health     string                       `json:"health"`
	Problem    string                       `json:"problem,omitempty"`
	// Moving is fenced, incoming or arrived. A copy that no PV names yet, or any more, has no phase.
	Moving volume.State `json:"moving,omitempty"`
	// Each is nil if the volume neither has any nor is to get any, or if its node did not answer.
	Backups   *nodeapi.Scheduled `json:"backups,omitempty"`
	Snapshots *nodeapi.Scheduled `json:"scheduledSnapshots,omitempty"`
	// Standby is nil if the volume neither has one nor asks for one.
	Standby *nodeapi.Standby `json:"standby,omitempty"`
	// MountedOn are the nodes that have a shared volume mounted.
	MountedOn []string `json:"mountedOn,omitempty"`
}

// Volumes lists the driver's PVs whose claims are, or were, in a namespace. An empty one takes them all.
func (c Cluster) Volumes(ctx context.Context, namespace string) (List[Volume], error) {
	pvs, err := c.Kube.CoreV1().PersistentVolumes().List(ctx, metav1.ListOptions{})
	if err != nil {
		return List[Volume]{}, err
	}
	all, err := c.listNodes(ctx)
	if err != nil {
		return List[Volume]{}, err
	}
	index, list := pvinfo.NewIndex(all), List[Volume]{Items: []Volume{}, Unreachable: []Unreachable{}}
	present := map[string]bool{}
	for i := range pvs.Items {
		pv := &pvs.Items[i]
		if pvinfo.ID(pv) == "" || namespace != "" && pvinfo.Claim(pv).Namespace != namespace {
			continue
		}
		if node, name := index.Node(pv); c.Node == "" || c.Node == name {
			if !pvinfo.Shared(pv) {
				present[name] = node != nil || len(all) == 0 // with no nodes in view, asking says why
			}
			list.Items = append(list.Items, fromPV(pv, name))
		}
	}
	if c.Node != "" && len(present) == 0 && FindNode(all, c.Node) == nil {
		return list, fmt.Errorf("there is no node %q: see `kubectl get nodes`", c.Node)
	}
	for _, name := range c.nodesOfMoves(ctx, namespace) {
		present[name] = len(all) == 0 || FindNode(all, name) != nil
	}
	var toAsk []string
	for _, name := range slices.Sorted(maps.Keys(present)) {
		if present[name] {
			toAsk = append(toAsk, name)
		} else {
			list.Unreachable = append(list.Unreachable, Unreachable{Node: name, Reason: "it is not in the cluster"})
		}
	}
	answers, silent := ask[nodeapi.Inventory](ctx, c, toAsk, "volumes")
	list.Unreachable = append(list.Unreachable, silent...)
	addRecords(list.Items, answers)
	c.addSharedRecords(ctx, &list)
	c.askStandbys(ctx, list.Items)
	list.Items = append(list.Items, copies(list.Items, answers, namespace)...)
	slices.SortStableFunc(list.Items, func(a, b Volume) int {
		return cmp.Or(cmp.Compare(a.Claim.Namespace, b.Claim.Namespace), cmp.Compare(a.Claim.Name, b.Claim.Name),
			cmp.Compare(a.Name, b.Name))
	})
	return list, ctx.Err()
}

func fromPV(pv *corev1.PersistentVolume, node string) Volume {
	return Volume{
		Name: pv.Name, Claim: pvinfo.Claim(pv), Phase: pv.Status.Phase, Class: pv.Spec.StorageClassName, Node: node,
		ID: pvinfo.ID(pv), Path: pvinfo.Path(pv), Backend: volume.Backend(pv.Spec.CSI.VolumeAttributes["backend"]),
		Size: pv.Spec.Capacity.Storage().Value(), Created: pv.CreationTimestamp.UTC(), Health: Unknown,
		Standby: assigned(pv),
	}
}

// nodesOfMoves names both ends of the moves under way, since either may have a copy that no PV leads to.
func (c Cluster) nodesOfMoves(ctx context.Context, namespace string) (names []string) {
	moves, _ := c.Moves().List(ctx) // a user who may not read them cannot ask the nodes either
	for _, m := range moves {
		if !m.Ended() && (namespace == "" ||
			slices.ContainsFunc(m.Claims, func(claim volume.Claim) bool { return claim.Namespace == namespace })) {
			names = append(names, m.From, m.To)
		}
	}
	return slices.DeleteFunc(names, func(name string) bool { return c.Node != "" && c.Node != name })
}

// copies lists the moving volumes that none of the listed PVs names.
func copies(listed []Volume, answers map[string]nodeapi.Inventory, namespace string) (found []Volume) {
	for _, node := range slices.Sorted(maps.Keys(answers)) {
		for _, v := range slices.Concat(answers[node].Volumes, answers[node].Arriving) {
			if v.Moving == "" || namespace != "" && v.Claim.Namespace != namespace ||
				slices.ContainsFunc(listed, func(l Volume) bool { return l.ID == v.ID }) {
				continue
			}
			found = append(found, Volume{
				Name: v.Name, Claim: v.Claim, Node: node, ID: v.ID, Path: v.Path, Backend: v.Backend, Size: v.Size,
				Created: v.Since, Health: Healthy, Moving: v.Moving,
			})
		}
	}
	return found
}

func addRecords(volumes []Volume, answers map[string]nodeapi.Inventory) {
	type key struct {
		node string
		id   volume.ID
	}
	records := map[key]nodeapi.Volume{}
	for node, answer := range answers {
		for _, record := range slices.Concat(answer.Volumes, answer.Arriving) {
			records[key{node, record.ID}] = record
		}
	}
	for i := range volumes {
		v := &volumes[i]
		_, answered := answers[v.Node]
		record, recorded := records[key{v.Node, v.ID}]
		v.Backups, v.Snapshots = record.Backups, record.Snapshots
		if v.Standby == nil || v.Standby.Node != "" { // otherwise only the controller knows why there is none
			v.Standby = cmp.Or(record.Standby, v.Standby)
		}
		switch {
		case recorded:
			v.setHealth(record)
		case answered:
			v.Health, v.Problem = Unavailable, "no online disk of its node has it"
		}
	}
}

func (v *Volume) setHealth(record nodeapi.Volume) {
	if record.Problem != "" {
		v.Health, v.Problem = Unavailable, record.Problem
		return
	}
	v.Health, v.Path, v.Backend, v.Moving = Healthy, record.Path, record.Backend, record.Moving
	if record.Unreserved != "" {
		v.Health, v.Problem = Unreserved, record.Unreserved
	}
	if record.Risk != "" {
		v.Health, v.Problem = AtRisk, record.Risk
	}
	if !record.Unmeasured {
		v.Used, v.UsedInodes = &record.Used, &record.UsedInodes
	}
}

func (c Cluster) addSharedRecords(ctx context.Context, list *List[Volume]) {
	if !slices.ContainsFunc(list.Items, func(v Volume) bool { return v.ID.Shared() }) {
		return
	}
	shared, err := c.Shared(ctx)
	records := map[volume.ID]Record{}
	for _, r := range shared.Volumes() {
		records[r.ID] = r
	}
	for i := range list.Items {
		v := &list.Items[i]
		switch r, recorded := records[v.ID]; {
		case !v.ID.Shared():
		case err != nil:
			v.Problem = err.Error()
		case recorded:
			v.Backups, v.MountedOn = r.Backups, r.MountedOn
			v.setHealth(r.Volume)
		default:
			if _, why := shared.Find(v.ID, v.Path); len(shared.ByNode) > 0 {
				v.Health, v.Problem = Unavailable, why.Error()
			} else {
				v.Problem = why.Error()
			}
		}
	}
}
