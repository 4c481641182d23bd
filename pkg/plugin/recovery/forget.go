package recovery

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/retry"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// ForgetPlan is what a node has stranded. Its JSON is the plugin's output: add fields, never change them.
type ForgetPlan struct {
	Node      string     `json:"node"`
	Volumes   []Stranded `json:"volumes"`
	Pods      []Pod      `json:"pods"`
	Snapshots []Snapshot `json:"snapshots"`
	// Waiting are the claims that were to be made on the node. They stay, and get another.
	Waiting     []volume.Claim          `json:"waitingClaims"`
	Unreachable []inventory.Unreachable `json:"unreachableNodes"` // the others, any of which may have its disk
	Done        bool                    `json:"done"`

	state *clusterState
}

// Stranded is a PV of the node.
type Stranded struct {
	Name         string                       `json:"name"`
	Claim        volume.Claim                 `json:"claim,omitzero"`
	Phase        corev1.PersistentVolumePhase `json:"phase"`
	Size         int64                        `json:"sizeBytes"`
	DeletesClaim bool                         `json:"deletesClaim"`

	pv    *corev1.PersistentVolume
	claim *corev1.PersistentVolumeClaim
}

// Snapshot is a VolumeSnapshot on the node, which may have been deleted, and its content.
type Snapshot struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	Content   string `json:"content"`

	content *snapshotv1.VolumeSnapshotContent
}

// PlanForget lists what a node has stranded, and changes nothing. It refuses a node whose data can still be had.
func PlanForget(ctx context.Context, c inventory.Cluster, node string) (*ForgetPlan, error) {
	s, err := readCluster(ctx, c)
	if err != nil {
		return nil, err
	}
	contents, err := c.Contents(ctx)
	if err != nil {
		return nil, err
	}
	plan, err := s.planForget(node, contents)
	if err != nil {
		return nil, err
	}
	return plan, plan.checkNoStandby(ctx)
}

func (s *clusterState) planForget(node string, contents []snapshotv1.VolumeSnapshotContent) (*ForgetPlan, error) {
	f := &ForgetPlan{
		Node: node, Volumes: []Stranded{}, Pods: []Pod{}, Snapshots: []Snapshot{}, Waiting: []volume.Claim{}, state: s,
	}
	f.Unreachable = slices.DeleteFunc(append([]inventory.Unreachable{}, s.unreachable...),
		func(u inventory.Unreachable) bool { return u.Node == node })
	if err := f.checkGone(s.node(node)); err != nil {
		return nil, err
	}
	if slices.ContainsFunc(s.disks, func(d inventory.Disk) bool { return d.Node == node }) {
		return nil, fmt.Errorf("node %s is not Ready, but its driver answers: bring the node back, "+
			"and then `kubectl localpath move --from %[1]s` empties it", node)
	}
	if i := slices.IndexFunc(s.disks, func(d inventory.Disk) bool { return f.isNode(d.LastNode) }); i >= 0 {
		return nil, fmt.Errorf("node %s may have the data of node %s, for `kubectl localpath recover`: %s",
			s.disks[i].Node, node, strings.Join(s.disks[i].Problems, " "))
	}
	holder, disks := map[volume.ID]string{}, map[volume.DiskID]bool{}
	for _, v := range s.records {
		holder[v.ID] = v.Node
	}
	for i := range s.PVs {
		pv := &s.PVs[i]
		id := pvinfo.ID(pv)
		if _, name := s.index.Node(pv); id == "" || !f.isNode(name) {
			continue
		}
		if holder[id] != "" {
			return nil, fmt.Errorf("a disk of node %s is now in node %s, with the data of PV %s: "+
				"run `kubectl localpath recover` first", node, holder[id], pv.Name)
		}
		if err := s.checkIdle(pv.Name); err != nil {
			return nil, err
		}
		f.addVolume(pv)
		if id.Valid() {
			disks[id.Disk()] = true
		}
	}
	for i := range contents {
		content := &contents[i]
		// One that was asked for after the node's end has no label.
		owner, id := content.Labels[volume.TopologyKey], inventory.ContentID(content)
		if f.isNode(owner) && !id.Shared() || owner == "" && id.Valid() && disks[id.Disk()] {
			ref := content.Spec.VolumeSnapshotRef
			f.Snapshots = append(f.Snapshots,
				Snapshot{Namespace: ref.Namespace, Name: ref.Name, Content: content.Name, content: content})
		}
	}
	for name, claim := range s.Claims {
		ours := claim.Annotations["volume.kubernetes.io/storage-provisioner"] == volume.DriverName
		if ours && claim.Spec.VolumeName == "" && claim.Annotations[pvinfo.SelectedNode] == node {
			f.Waiting = append(f.Waiting, name)
		}
	}
	slices.SortFunc(f.Waiting, func(a, b volume.Claim) int { return cmp.Compare(a.String(), b.String()) })
	return f, nil
}

func (s *clusterState) checkIdle(pv string) error {
	switch copying := s.copyOf(pv, ""); {
	case copying != nil:
		return fmt.Errorf("PV %s cannot be freed while it is in an unfinished copy: end that first, with `%s`", pv,
			cmp.Or(copying.Cancel(), copying.Finish()))
	case s.moves[pv] != "":
		return fmt.Errorf("PV %s cannot be freed while %s, whose other node may have its data: "+
			"end that first, with `kubectl localpath move --cancel %s --force`", pv, s.busy[pv], s.moves[pv])
	case s.busy[pv] != "":
		return fmt.Errorf("PV %s cannot be freed while %s: let that end", pv, s.busy[pv])
	}
	return nil
}

// isNode reports whether a name is the node's, in full or in the short form that PVs have.
func (f *ForgetPlan) isNode(name string) bool {
	return name != "" && (name == f.Node || name == volume.TopologyValue(f.Node))
}

func (f *ForgetPlan) checkGone(node *corev1.Node) error {
	if node == nil { // the user may have given that short form
		i := slices.IndexFunc(f.state.Nodes, func(n corev1.Node) bool { return volume.TopologyValue(n.Name) == f.Node })
		if i >= 0 {
			return fmt.Errorf("that is node %s: give its full name", f.state.Nodes[i].Name)
		}
	}
	if schedule.Ready(node) {
		return fmt.Errorf("node %s is Ready, and only one that is gone for good can be forgotten: to empty it, "+
			"run `kubectl localpath move --from %[1]s`", node.Name)
	}
	return nil
}

func (f *ForgetPlan) addVolume(pv *corev1.PersistentVolume) {
	name, claim := pvinfo.Claim(pv), f.state.claimOf(pv)
	f.Volumes = append(f.Volumes, Stranded{
		Name: pv.Name, Claim: name, Phase: pv.Status.Phase, Size: pv.Spec.Capacity.Storage().Value(),
		DeletesClaim: claim != nil, pv: pv, claim: claim,
	})
	if claim == nil && f.state.Claims[name] != nil {
		return // the name is another claim's now, and so are the pods
	}
	for _, pod := range f.state.Users[name] {
		// One with a node holds the claim. One with none is deleted only so that its controller makes the claim again.
		if at := pod.Spec.NodeName; f.isNode(at) || at != "" && claim != nil ||
			at == "" && metav1.GetControllerOf(pod) != nil {
			f.Pods = addPod(f.Pods, pod)
		}
	}
}

// Empty reports whether there is nothing to free.
func (f *ForgetPlan) Empty() bool { return len(f.Volumes)+len(f.Snapshots)+len(f.Waiting) == 0 }

const (
	pollInterval  = 200 * time.Millisecond
	deleteTimeout = 2 * time.Minute
)

// ourFinalizers wait for the node's provisioner, or for a claim that has gone by then. Kubernetes would take its own
// off too, but at 20 writes a second.
var ourFinalizers = []string{pvswap.ProvisionerFinalizer, pvswap.ProtectionFinalizer}

// Apply frees all of it. Every PV is Retain before any claim goes, so a node that returns at any moment erases nothing.
// The PVs go last, because they are how a second run finds the rest.
func (f *ForgetPlan) Apply(ctx context.Context) error {
	placed := slices.DeleteFunc(slices.Clone(f.Pods), func(p Pod) bool { return p.object.Spec.NodeName == "" })
	for _, step := range []func() error{
		func() error { return f.markNode(ctx) },
		func() error { return each(ctx, f.Volumes, f.retain) },
		func() error { return each(ctx, f.Snapshots, f.dropSnapshot) },
		func() error { return each(ctx, f.Waiting, f.unselect) },
		func() error { return each(ctx, f.Volumes, f.deleteClaim) },
		func() error { return each(ctx, placed, f.state.deletePod) },
		func() error { return each(ctx, f.Volumes, f.awaitClaim) },
		func() error { return each(ctx, f.Pods, f.state.deletePod) },
		func() error { return each(ctx, f.Volumes, f.dropPV) },
	} {
		if err := step(); err != nil {
			return fmt.Errorf("%w\nNo data was erased. Run this again to finish", err)
		}
	}
	f.Done = true
	return nil
}

// markNode checks the node again, since a user may have taken long to confirm.
func (f *ForgetPlan) markNode(ctx context.Context) error {
	nodes := f.state.cluster.Kube.CoreV1().Nodes()
	return retry.RetryOnConflict(retry.DefaultRetry, func() error {
		node, err := nodes.Get(ctx, f.Node, metav1.GetOptions{})
		if err = cmp.Or(err, f.checkGone(node)); err != nil {
			return kube.IgnoreNotFound(err)
		}
		metav1.SetMetaDataAnnotation(&node.ObjectMeta, v1alpha1.ForgottenAnnotation,
			time.Now().UTC().Format(time.RFC3339))
		_, err = nodes.Update(ctx, node, metav1.UpdateOptions{})
		return err
	})
}

// changePV edits the very PV that was planned for. It reports whether that still exists.
func (f *ForgetPlan) changePV(
	ctx context.Context, s Stranded, edit func(*corev1.PersistentVolume),
) (exists bool, err error) {
	pvs := f.state.cluster.Kube.CoreV1().PersistentVolumes()
	err = retry.RetryOnConflict(wait.Backoff{Steps: 20}, func() error {
		pv, err := pvs.Get(ctx, s.Name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		if pv.UID != s.pv.UID {
			return fmt.Errorf("PV %s was replaced meanwhile", s.Name)
		}
		edit(pv)
		_, err = pvs.Update(ctx, pv, metav1.UpdateOptions{})
		return err
	})
	return !apierrors.IsNotFound(err), kube.IgnoreNotFound(err)
}

func (f *ForgetPlan) retain(ctx context.Context, s Stranded) error {
	exists, err := f.changePV(ctx, s, func(pv *corev1.PersistentVolume) {
		pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
	})
	if !exists && s.claim != nil {
		return fmt.Errorf("PV %s was deleted meanwhile, or is being replaced", s.Name)
	}
	return err
}

func (f *ForgetPlan) dropSnapshot(ctx context.Context, s Snapshot) error {
	if err := f.state.cluster.AbandonContent(ctx, s.content); err != nil {
		return fmt.Errorf("free snapshot %s/%s: %w", s.Namespace, s.Name, err)
	}
	return nil
}

func (f *ForgetPlan) unselect(ctx context.Context, name volume.Claim) error {
	patch := fmt.Appendf(nil, `{"metadata": {"annotations": {%q: null}}}`, pvinfo.SelectedNode)
	_, err := f.state.cluster.Kube.CoreV1().PersistentVolumeClaims(name.Namespace).Patch(ctx, name.Name,
		types.MergePatchType, patch, metav1.PatchOptions{})
	return ignoreGone(err)
}

func (f *ForgetPlan) deleteClaim(ctx context.Context, s Stranded) error {
	if s.claim == nil {
		return nil
	}
	return ignoreGone(f.state.cluster.Kube.CoreV1().PersistentVolumeClaims(s.Claim.Namespace).Delete(ctx, s.Claim.Name,
		sameObject(s.claim)))
}

func (f *ForgetPlan) awaitClaim(ctx context.Context, s Stranded) error {
	if s.claim == nil {
		return nil
	}
	pvcs := f.state.cluster.Kube.CoreV1().PersistentVolumeClaims(s.Claim.Namespace)
	err := wait.PollUntilContextTimeout(ctx, pollInterval, deleteTimeout,
		true, func(ctx context.Context) (bool, error) {
			claim, err := pvcs.Get(ctx, s.Claim.Name, metav1.GetOptions{})
			return err != nil || claim.UID != s.claim.UID, ignoreGone(err)
		})
	if errors.Is(err, context.DeadlineExceeded) {
		return fmt.Errorf("claim %s has not gone within %v: see `kubectl localpath explain -n %s %s`", s.Claim,
			deleteTimeout, s.Claim.Namespace, s.Claim.Name)
	}
	return err
}

// dropPV leaves a finalizer that is someone else's to its owner.
func (f *ForgetPlan) dropPV(ctx context.Context, s Stranded) error {
	if err := ignoreGone(f.state.cluster.Kube.CoreV1().PersistentVolumes().Delete(ctx, s.Name,
		sameObject(s.pv))); err != nil {
		return err
	}
	_, err := f.changePV(ctx, s, func(pv *corev1.PersistentVolume) {
		pv.Finalizers = slices.DeleteFunc(pv.Finalizers, func(name string) bool {
			return slices.Contains(ourFinalizers, name)
		})
	})
	return err
}
