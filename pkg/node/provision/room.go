package provision

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// The other claims of a pod follow its first well within this.
const admissionTTL = 2 * time.Minute

// podClaims are the claims of one pod that waits for a node.
type podClaims []volume.Claim

// needs are the hard volumes that claims wait for.
type needs map[volume.Claim]engine.PendingVolume

// admit lets a claim have a volume here only if the other claims of its pod can too. The scheduler checks each
// alone, and the first that binds ties the pod to this node.
func (g *Gate) admit(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	name, waiting := claims.Key(claim), g.waitingBeside(claim)
	if _, hard := waiting[name]; len(waiting) == 0 || hard && len(waiting) == 1 || g.isAdmitted(name) {
		g.admitted.Set(name, claim.UID, admissionTTL)
		return nil
	}
	// Who shares a pod matters only where there is not room for all.
	if g.admitIf(claim, func() error { return g.checkRoom(name, waiting) }) == nil {
		return nil
	}
	pods, err := g.unscheduledPods(ctx, claim.Namespace, waiting)
	if err != nil {
		return status.Errorf(codes.Unavailable, "cannot list the pods that wait for a node: %v", err)
	}
	return g.admitIf(claim, func() error { return g.checkPods(name, waiting, pods) })
}

func (g *Gate) admitIf(claim *corev1.PersistentVolumeClaim, check func() error) error {
	g.admitting.Lock()
	defer g.admitting.Unlock()
	err := check()
	if err == nil {
		g.admitted.Set(claims.Key(claim), claim.UID, admissionTTL)
	}
	return err
}

func (g *Gate) isAdmitted(name volume.Claim) bool {
	uid, admitted := g.admitted.Get(name)
	claim := g.pending.Get(name.Namespace, name.Name)
	return admitted && (claim == nil || claim.UID == uid)
}

// waitingBeside gives the hard claims that were sent to this node, or that may yet be sent with this claim.
func (g *Gate) waitingBeside(claim *corev1.PersistentVolumeClaim) needs {
	waiting := needs{}
	type kind struct {
		class           string
		block, selector bool
	}
	parsed := map[kind]volume.Class{} // a burst has many claims, and few kinds
	for _, other := range g.pending.List() {
		node, className := other.Annotations[pvinfo.SelectedNode], claims.ClassName(other)
		if node != g.node && (node != "" || other.Namespace != claim.Namespace) {
			continue
		}
		key := kind{className, claims.IsBlock(other), other.Spec.Selector != nil}
		class, known := parsed[key]
		if !known {
			class, _ = claims.HardClass(other, g.classes.Get("", className))
			parsed[key] = class
		}
		if class.Hard {
			waiting[claims.Key(other)] = engine.PendingVolume{
				Name: claims.VolumeName(other), Size: claims.Size(other), Class: class, ClassName: className,
			}
		}
	}
	return waiting
}

func (g *Gate) unscheduledPods(ctx context.Context, own string, waiting needs) (pods []podClaims, err error) {
	namespaces := map[string]bool{own: true}
	for name := range waiting {
		namespaces[name.Namespace] = true
	}
	for namespace := range namespaces {
		list, err := g.client.Pods(namespace).List(ctx, metav1.ListOptions{FieldSelector: "spec.nodeName="})
		if err != nil {
			return nil, err
		}
		for i := range list.Items {
			var pod podClaims
			for _, name := range claims.Of(&list.Items[i]) {
				pod = append(pod, volume.Claim{Namespace: namespace, Name: name})
			}
			pods = append(pods, pod)
		}
	}
	return pods, nil
}

// checkPods passes a claim if one of its pods fits, beside the pods that already have a claim here.
func (g *Gate) checkPods(name volume.Claim, waiting needs, pods []podClaims) (err error) {
	var promised podClaims
	var own []podClaims
	for _, pod := range pods {
		uses, begun := slices.Contains(pod, name), slices.ContainsFunc(pod, g.isAdmitted)
		if uses {
			own = append(own, pod)
		} else if begun {
			promised = append(promised, pod...)
		}
	}
	// If the pods that were admitted earlier no longer fit anyway, hold no room for them.
	if !g.disks.Fit(waiting.of(promised).largestFirst()) {
		promised = nil
	}
	if len(own) == 0 {
		own = []podClaims{{name}}
	}
	for _, pod := range own {
		if len(waiting.of(pod)) == 0 || len(pod) == 1 && len(waiting.of(promised)) == 0 || g.keepsDataOf(pod, waiting) {
			return nil // the engine has the last word on these
		}
		if slices.ContainsFunc(pod, g.isAdmitted) {
			promised = nil // this pod's room was promised too
		}
		if err = g.checkRoom(name, waiting.of(slices.Concat(pod, promised))); err == nil {
			return nil
		}
		if status.Code(err) == codes.ResourceExhausted {
			err = status.Errorf(codes.ResourceExhausted,
				"node %s cannot take the volume: the hard claims of its pod (%s) %s in the room that is left there",
				g.node, waiting.of(pod), claims.NoRoomTogether)
		}
	}
	return err
}

// checkRoom asks whether all the volumes fit if the one of this claim is made now.
func (g *Gate) checkRoom(name volume.Claim, all needs) error {
	sorted := all.largestFirst()
	asAsked := sorted
	if own, hard := all[name]; hard {
		isOwn := func(v engine.PendingVolume) bool { return v.Name == own.Name }
		others := slices.DeleteFunc(slices.Clone(sorted), isOwn)
		asAsked = append([]engine.PendingVolume{own}, others...)
	}
	switch {
	case g.disks.Fit(asAsked):
		return nil
	case g.disks.Fit(sorted):
		return status.Error(codes.Aborted, "a larger claim picks its disk first, or it would find none: try again")
	}
	return status.Error(codes.ResourceExhausted, "no room")
}

// keepsDataOf reports whether this node has an earlier volume of one of these claims. Such a claim may need no new
// room, and must not be sent away from its data.
func (g *Gate) keepsDataOf(pod podClaims, waiting needs) bool {
	return slices.ContainsFunc(g.disks.List(), func(v engine.Volume) bool {
		need, waits := waiting[v.Claim]
		return waits && need.Name != v.Name && slices.Contains(pod, v.Claim)
	})
}

func (all needs) of(names podClaims) needs {
	some := needs{}
	for _, name := range names {
		if need, hard := all[name]; hard {
			some[name] = need
		}
	}
	return some
}

func (all needs) largestFirst() []engine.PendingVolume {
	return slices.SortedFunc(maps.Values(all), func(a, b engine.PendingVolume) int {
		return cmp.Or(cmp.Compare(b.Size, a.Size), cmp.Compare(a.Name, b.Name))
	})
}

func (all needs) String() string {
	var parts []string
	for name, need := range all {
		parts = append(parts, name.Name+": "+volume.FormatBytes(need.Size))
	}
	slices.Sort(parts)
	return strings.Join(parts, ", ")
}
