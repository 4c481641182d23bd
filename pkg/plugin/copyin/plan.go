package copyin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/placement"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/adopt"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// planner is one reading of the cluster. Each step that it plans counts on those before.
type planner struct {
	*Request
	placement.Objects
	survey   *placement.Survey
	users    []placement.User
	layout   schedule.Cluster
	shares   placement.Shares
	budgets  []policyv1.PodDisruptionBudget
	csiNodes []storagev1.CSINode
	drivers  map[string]*corev1.Pod
	class    *storagev1.StorageClass // nil in an undo
	hard     bool
	share    string           // the path of the class's, if it has one
	sharers  inventory.Shared // what the nodes say of that
	archives bool             // the class never erases a deleted claim's data
	free     map[string]int64 // of the nodes that were asked
}

// unchangedError says why a claim needs nothing.
type unchangedError string

func (u unchangedError) Error() string { return string(u) }

// Plan gives the steps of a copy or of an undo, for claims of one namespace. It changes nothing.
func (r *Request) Plan(ctx context.Context) (steps []*Step, _ error) {
	records, err := r.unfinished(ctx)
	if err != nil {
		return nil, err
	}
	p, err := r.read(ctx)
	if err != nil {
		return nil, err
	}
	for _, found := range records {
		if slices.ContainsFunc(r.Claims, found.has) {
			steps = append(steps, p.resume(found))
		}
	}
	var entries []*entry
	for _, claim := range r.Claims {
		if slices.ContainsFunc(records, func(found record) bool { return found.has(claim) }) {
			continue
		}
		switch e, err := p.entry(claim); {
		case errors.As(err, new(unchangedError)):
			steps = append(steps, alone(r.action(), claim, Unchanged, err.Error()))
		case err != nil:
			steps = append(steps, alone(r.action(), claim, Refused, err.Error()))
		default:
			entries = append(entries, e)
		}
	}
	for _, group := range p.tied(entries) {
		planned := record{Action: r.action(), Entries: group}
		err := p.complete(ctx, &planned)
		step := p.describe(planned)
		if err != nil {
			step.State, step.Reason = Refused, err.Error()
		}
		steps = append(steps, step)
	}
	return steps, ctx.Err()
}

func (r *Request) action() Action {
	switch {
	case r.DiscardWrites:
		return GoBack
	case r.Undo:
		return CopyBack
	}
	return Copy
}

func (r *record) has(claim volume.Claim) bool {
	return slices.ContainsFunc(r.Entries, func(e *entry) bool { return e.Claim == claim })
}

func alone(action Action, claim volume.Claim, state State, reason string) *Step {
	return &Step{Action: action, State: state, Reason: reason, Volumes: []Volume{{Claim: claim}}}
}

func (r *Request) read(ctx context.Context) (*planner, error) {
	objects, err := placement.Read(ctx, r.API, movestore.New(r.API, v1alpha1.Namespace))
	if err != nil {
		return nil, err
	}
	p := &planner{
		Request: r, Objects: objects, survey: placement.NewSurvey(objects), free: map[string]int64{},
		layout: schedule.New(objects.Nodes, objects.Namespaces, objects.Pods),
		shares: placement.NewShares(objects.Nodes, objects.Drivers),
	}
	p.users = p.survey.Users()
	budgets, err := r.Kube.PolicyV1().PodDisruptionBudgets(r.Claims[0].Namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	csiNodes, err := r.Kube.StorageV1().CSINodes().List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	p.budgets, p.csiNodes = budgets.Items, csiNodes.Items
	if p.drivers, err = r.Nodes.Drivers(ctx); err != nil || r.Undo {
		return p, err
	}
	return p, p.pickClass(ctx)
}

// pickClass takes the one that is named, or else the default, or else the plainest on the nodes' own disks.
func (p *planner) pickClass(ctx context.Context) error {
	configured, err := inventory.Cluster{Kube: p.Kube}.Config(ctx)
	if err != nil {
		return fmt.Errorf("read the driver's configuration: %w", err)
	}
	rank := func(class *storagev1.StorageClass) int {
		switch {
		case class.Annotations["storageclass.kubernetes.io/is-default-class"] == "true":
			return -1
		case inventory.ClassShare(configured, class) != "":
			return math.MaxInt
		}
		return len(class.Parameters) + len(class.AllowedTopologies)
	}
	for i := range p.Classes {
		class := &p.Classes[i]
		if class.Provisioner == volume.DriverName && (p.Class == "" || class.Name == p.Class) &&
			(p.class == nil || rank(class) < rank(p.class)) {
			p.class = class
		}
	}
	if p.class == nil {
		return fmt.Errorf("%s has no class%s: see `kubectl get storageclass`", volume.DriverName,
			strings.TrimSuffix(" "+p.Class, " "))
	}
	parsed, err := volume.ParseClass(p.class.Parameters)
	p.hard, p.share = parsed.Hard, inventory.ClassShare(configured, p.class)
	p.archives = parsed.KeepSeconds == volume.Forever
	if err == nil && p.share != "" {
		err = parsed.CheckShared()
	}
	if err != nil {
		return fmt.Errorf("class %s: %w", p.class.Name, err)
	}
	if p.share != "" {
		p.sharers, err = inventory.Cluster{Kube: p.Kube, Nodes: p.Request.Nodes, Timeout: nodeTimeout}.Shared(ctx)
	}
	return err
}

func (p *planner) describe(r record) *Step {
	step := &Step{Action: r.Action, State: Planned, Node: r.Node, Class: r.Class, record: r}
	for _, e := range r.Entries {
		step.Volumes = append(step.Volumes,
			Volume{Claim: e.Claim, Driver: driverOf(e.Old), Kept: e.Kept, Retains: e.Retains})
	}
	if !r.Committed {
		pods := r.among(p.Pods, isPlaced)
		step.Live = r.canCopyLive(pods)
		for _, pod := range pods {
			step.Pods = append(step.Pods, pod.Name)
		}
	}
	return step
}

// resume plans what an earlier command has left. The opposite command cancels it, if it is not committed.
func (p *planner) resume(r record) *Step {
	step := p.describe(r)
	step.Resumes = true
	switch opposite := p.Undo == (r.Action == Copy); {
	case opposite && r.Committed:
		step.State, step.Reason = Refused, "a switch the other way is half done: run that command again first"
	case opposite:
		step.Action, step.Pods, step.Live = Cancel, nil, false
	case r.Committed:
	case r.Action != p.action():
		step.State, step.Reason = Refused, "an undo of the other kind is unfinished: run that again, "+
			"or cancel it with `adopt --copy`"
	case p.Class != "" && p.Class != r.Class || p.Node != "" && p.Node != r.Node ||
		slices.ContainsFunc(r.Entries, func(e *entry) bool { return p.Size > e.Size }):
		step.State, step.Reason = Refused, "a copy with another class, node or size is unfinished: "+
			"go on without those flags, or cancel it with --undo"
	}
	return step
}

func (p *planner) claim(name volume.Claim) *corev1.PersistentVolumeClaim {
	i := slices.IndexFunc(p.PVCs, func(claim corev1.PersistentVolumeClaim) bool { return claims.Key(&claim) == name })
	if i < 0 {
		return nil
	}
	return &p.PVCs[i]
}

// entry checks what concerns one claim alone.
func (p *planner) entry(name volume.Claim) (*entry, error) {
	claim := p.claim(name)
	if claim == nil {
		return nil, errors.New("there is no such claim")
	}
	pv := p.survey.PV(claim.Spec.VolumeName)
	switch {
	case pv == nil || pv.Spec.ClaimRef == nil || pv.Spec.ClaimRef.UID != claim.UID:
		return nil, errors.New("it is not bound to a volume")
	case !p.Undo && pvinfo.ID(pv) != "":
		return nil, unchangedError("it has a volume of " + volume.DriverName)
	case p.Undo && pvinfo.ID(pv) == "":
		return nil, unchangedError("it has a volume of " + driverOf(pv))
	case claims.IsBlock(claim) && p.share != "":
		return nil, errors.New("it is a raw block claim, and a share holds only files: name another class with --class")
	case claims.IsEphemeral(claim):
		return nil, errors.New("it goes with its pod: name a class of " + volume.DriverName + " in the pod's template")
	}
	if err := pvswap.Check(asReplaceable(pv), claim); err != nil {
		return nil, err
	}
	e := &entry{Claim: name, ClaimUID: claim.UID, Old: pv.DeepCopy()}
	e.Old.ManagedFields = nil
	if p.Undo {
		return e, p.findWayBack(e)
	}
	e.Kept, e.Size = p.freeName(pv, "-old"), max(p.Size, claims.Size(claim), pv.Spec.Capacity.Storage().Value())
	if manyNodes(pv) && p.Class == "" && pvinfo.IsBlock(pv) {
		return nil, errors.New("pods on several nodes may share it, and a raw device of " + volume.DriverName +
			" is on one node: name a class with --class to keep its pods there")
	}
	if manyNodes(pv) && p.Class == "" {
		return nil, errors.New("pods on several nodes may share it: name a shared class with --class, " +
			"or another to keep its pods on one node")
	}
	e.Retains = pv.Spec.PersistentVolumeReclaimPolicy == erase && !p.archives && adopt.NFSSubdirKeeps(pv, p.Classes)
	return e, p.checkSole(pv)
}

// asReplaceable hides what would stop only the controller: an attacher's finalizer, a copy's mark, and Secrets.
func asReplaceable(pv *corev1.PersistentVolume) *corev1.PersistentVolume {
	pv = pv.DeepCopy()
	pv.Finalizers = blockingFinalizers(pv)
	delete(pv.Annotations, v1alpha1.CopyingAnnotation)
	if pv.Spec.CSI != nil {
		pv.Spec.CSI = &corev1.CSIPersistentVolumeSource{}
	}
	return pv
}

func (p *planner) findWayBack(e *entry) error {
	if _, err := p.survey.Tied(e.Old.Name); errors.As(err, new(placement.MovingError)) {
		return err
	}
	i := slices.IndexFunc(p.PVs, func(pv corev1.PersistentVolume) bool {
		return isKept(&pv, e.ClaimUID) && isReleasable(&pv, e.Claim) && pvinfo.ID(&pv) == "" &&
			pv.Spec.PersistentVolumeReclaimPolicy == retain
	})
	if i < 0 {
		return errors.New("no old volume is kept for it: it was not copied, or that volume was released")
	}
	e.Target, e.Kept = p.PVs[i].Name, p.freeName(e.Old, "-copy")
	return cmp.Or(checkWhole(p.action(), &p.PVs[i]), p.checkSole(&p.PVs[i]))
}

// checkWhole refuses to take a kept volume as it is once an undo has written to it.
func checkWhole(action Action, kept *corev1.PersistentVolume) error {
	if action == GoBack && kept.Annotations[v1alpha1.OverwrittenAnnotation] != "" {
		return finalf("an undo that did not finish has written to its old volume, which is no longer whole: " +
			"undo without --discard-writes")
	}
	return nil
}

// freeName is for a second PV of a volume. An earlier try or undo may have left one.
func (p *planner) freeName(pv *corev1.PersistentVolume, suffix string) string {
	name := shorten(pv.Name, suffix)
	for n := 2; p.survey.PV(name) != nil; n++ {
		name = shorten(pv.Name, fmt.Sprint(suffix, "-", n))
	}
	return name
}

func (p *planner) usersOf(entries []*entry) []placement.User {
	r := record{Entries: entries}
	return slices.DeleteFunc(slices.Clone(p.users), func(u placement.User) bool {
		return !slices.ContainsFunc(u.Claims, r.has)
	})
}

// tied groups the entries whose claims share a pod, directly or through others.
func (p *planner) tied(entries []*entry) (groups [][]*entry) {
	for len(entries) > 0 {
		group := []*entry{entries[0]}
		entries = entries[1:]
		for size := 0; size < len(group); {
			size = len(group)
			users := p.usersOf(group)
			entries = slices.DeleteFunc(entries, func(e *entry) bool {
				shares := slices.ContainsFunc(users, func(u placement.User) bool {
					return slices.Contains(u.Claims, e.Claim)
				})
				if shares {
					group = append(group, e)
				}
				return shares
			})
		}
		groups = append(groups, group)
	}
	return groups
}

// complete checks what concerns the pods, and gives a record its class and node.
func (p *planner) complete(ctx context.Context, r *record) (err error) {
	pods := r.among(p.Pods, isPlaced)
	if err := cmp.Or(checkControlled(pods), p.checkBudgets(pods)); err != nil {
		return err
	}
	if !p.Undo {
		r.Class, r.KeepFree = p.class.Name, !p.hard
		for _, e := range r.Entries {
			if err := r.checkOneNode(pods, e); err != nil && p.share == "" {
				return err
			}
		}
	}
	if r.Node, err = p.pickNode(ctx, r, pods); err != nil {
		return err
	}
	return p.checkNodesAnswer(ctx, r, append(nodesOf(pods), r.Node))
}

// checkBudgets refuses what waiting cannot mend: all the pods must be down at once.
func (p *planner) checkBudgets(pods []*corev1.Pod) error {
	for _, budget := range p.budgets {
		selector, err := metav1.LabelSelectorAsSelector(budget.Spec.Selector)
		if err != nil {
			continue // it matches no pod
		}
		var covered int32
		for _, pod := range pods {
			if schedule.PodReady(pod) && selector.Matches(labels.Set(pod.Labels)) {
				covered++
			}
		}
		if allowed := max(budget.Status.ExpectedPods-budget.Status.DesiredHealthy, 0); covered > allowed {
			return fmt.Errorf("PodDisruptionBudget %s lets %d of its pods stop, and %d must: relax it, "+
				"or scale them to zero first", budget.Name, allowed, covered)
		}
	}
	return nil
}
