// Package recovery deals with lost nodes and clusters. A Plan binds the volumes that the disks record, where those are
// now. A Forgetting frees what a node has stranded. Neither erases data, and both can be interrupted and planned again.
package recovery

import (
	"context"
	"slices"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/nodeexec"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// world is the cluster and its disks, as they were read.
type world struct {
	cluster inventory.Cluster

	records     []inventory.Record // the whole copies
	snapshots   []inventory.Record
	disks       []inventory.Disk
	unreachable []inventory.Unreachable
	pvs         []corev1.PersistentVolume
	nodes       []corev1.Node
	classes     []storagev1.StorageClass
	claims      map[volume.Claim]*corev1.PersistentVolumeClaim
	users       map[volume.Claim][]*corev1.Pod
	busy        map[string]string // what is under way for a PV
	moves       map[string]string // the move that a PV is in

	index  pvinfo.Index
	byID   map[volume.ID]*corev1.PersistentVolume
	byName map[string]*corev1.PersistentVolume
}

// readWorld asks every node, whichever the user has named: any may have another copy.
func readWorld(ctx context.Context, c inventory.Cluster) (*world, error) {
	c.Node = ""
	w := &world{
		cluster: c, busy: map[string]string{}, moves: map[string]string{},
		claims: map[volume.Claim]*corev1.PersistentVolumeClaim{}, users: map[volume.Claim][]*corev1.Pod{},
	}
	// Journals are read on both sides of the rest, since one may end, or begin, meanwhile.
	for _, read := range []func(context.Context) error{w.readOperations, w.askNodes, w.readObjects, w.readOperations} {
		if err := read(ctx); err != nil {
			return nil, err
		}
	}
	return w, nil
}

func (w *world) askNodes(ctx context.Context) error {
	var asking errgroup.Group
	asking.Go(func() error {
		disks, err := w.cluster.Disks(ctx)
		w.disks = disks.Items
		return err
	})
	copies, snapshots, err := w.cluster.Copies(ctx)
	w.records, w.snapshots, w.unreachable = copies.Items, snapshots, copies.Unreachable
	if waitErr := asking.Wait(); err == nil {
		err = waitErr
	}
	for _, u := range w.unreachable {
		if u.Reason == nodeexec.ErrForbidden.Error() {
			return nodeexec.ErrForbidden
		}
	}
	return err
}

func (w *world) readOperations(ctx context.Context) error {
	moves, err := w.cluster.Moves().List(ctx)
	if err != nil {
		return err
	}
	replacements, err := w.cluster.Swaps().Active(ctx)
	if err != nil {
		return err
	}
	for pv, r := range replacements {
		w.busy[pv] = "the driver's controller is replacing its PV (" + string(r.Spec.Operation) + ")"
	}
	for _, m := range moves {
		for _, pv := range m.PVs {
			if !m.Ended() {
				w.busy[pv] = "it is in " + m.Name + ", from " + m.From + " to " + m.To
				w.moves[pv] = m.Name
			}
		}
	}
	return nil
}

func (w *world) readObjects(ctx context.Context) error {
	core, all := w.cluster.Kube.CoreV1(), metav1.ListOptions{}
	// Claims come before PVs, so that a volume which is being provisioned shows in one or the other.
	claims, err := core.PersistentVolumeClaims(metav1.NamespaceAll).List(ctx, all)
	if err != nil {
		return err
	}
	pvs, err := core.PersistentVolumes().List(ctx, all)
	if err != nil {
		return err
	}
	pods, err := core.Pods(metav1.NamespaceAll).List(ctx, all)
	if err != nil {
		return err
	}
	members, err := core.Nodes().List(ctx, all)
	if err != nil {
		return err
	}
	classes, err := w.cluster.Kube.StorageV1().StorageClasses().List(ctx, all)
	if err != nil {
		return err
	}
	w.pvs, w.nodes, w.classes, w.index = pvs.Items, members.Items, classes.Items, pvinfo.NewIndex(members.Items)
	w.byID, w.byName = map[volume.ID]*corev1.PersistentVolume{}, map[string]*corev1.PersistentVolume{}
	for i := range w.pvs {
		pv := &w.pvs[i]
		w.byID[pvinfo.ID(pv)], w.byName[pv.Name] = pv, pv
	}
	for i := range claims.Items {
		w.claims[nameOf(&claims.Items[i])] = &claims.Items[i]
	}
	for i := range pods.Items {
		for _, claim := range claimsOf(&pods.Items[i]) {
			w.users[claim] = append(w.users[claim], &pods.Items[i])
		}
	}
	return nil
}

func nameOf(object metav1.Object) volume.Claim {
	return volume.Claim{Namespace: object.GetNamespace(), Name: object.GetName()}
}

// claimOf gives nil unless the very claim that a PV is bound to exists.
func (w *world) claimOf(pv *corev1.PersistentVolume) *corev1.PersistentVolumeClaim {
	if claim := w.claims[pvinfo.Claim(pv)]; claim != nil && claim.UID == pv.Spec.ClaimRef.UID &&
		claim.Spec.VolumeName == pv.Name {
		return claim
	}
	return nil
}

// node gives nil for one that is not in the cluster.
func (w *world) node(name string) *corev1.Node {
	if i := slices.IndexFunc(w.nodes, func(n corev1.Node) bool { return n.Name == name }); i >= 0 {
		return &w.nodes[i]
	}
	return nil
}

func (w *world) silent(node string) bool {
	return slices.ContainsFunc(w.unreachable, func(u inventory.Unreachable) bool { return u.Node == node })
}
