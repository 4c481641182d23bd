package explain

import (
	"cmp"
	"context"
	"errors"
	"regexp"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/component-helpers/storage/ephemeral"

	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/nodeexec"
)

// explainer makes one Report. It reads each thing once, and only when a check needs it.
type explainer struct {
	ctx context.Context
	inventory.Cluster
	namespace string
	report    *Report
	cache     map[string]any // lists and nodes' answers; nil for one that could not be had
}

func newExplainer(ctx context.Context, c inventory.Cluster, kind, namespace, name string) *explainer {
	return &explainer{ctx: ctx, Cluster: c, namespace: namespace, cache: map[string]any{}, report: &Report{
		Kind: kind, Namespace: namespace, Name: name, Findings: []Finding{}, Volumes: []Chain{}, Unchecked: []string{},
	}}
}

// readable reports whether err is nil, and otherwise notes in the report what could not be read.
func (e *explainer) readable(what string, err error) bool {
	if err == nil {
		return true
	}
	note := what + " (" + err.Error() + ")"
	if apierrors.IsForbidden(err) || errors.Is(err, nodeexec.ErrForbidden) {
		note = what + " (not allowed)"
	}
	if !slices.Contains(e.report.Unchecked, note) {
		e.report.Unchecked = append(e.report.Unchecked, note)
	}
	return false
}

// list gives the items of a kind, and whether they could be read.
func list[Item runtime.Object, List runtime.Object](
	e *explainer, what string, fetch func(context.Context, metav1.ListOptions) (List, error),
) (items []Item, known bool) {
	if cached, tried := e.cache[what]; tried {
		items, known = cached.([]Item)
		return items, known
	}
	e.cache[what] = nil
	all, err := fetch(e.ctx, metav1.ListOptions{})
	if err == nil {
		err = meta.EachListItem(all, func(object runtime.Object) error {
			if item, fits := object.(Item); fits {
				items = append(items, item)
			}
			return nil
		})
	}
	if !e.readable(what, err) {
		return nil, false
	}
	e.cache[what] = items
	return items, true
}

func named[Item metav1.Object](items []Item, name string) (found Item) {
	if i := slices.IndexFunc(items, func(item Item) bool { return item.GetName() == name }); i >= 0 {
		found = items[i]
	}
	return found
}

func (e *explainer) pods() ([]*corev1.Pod, bool) {
	return list[*corev1.Pod](e, "pods", e.Kube.CoreV1().Pods(e.namespace).List)
}

func (e *explainer) claims() ([]*corev1.PersistentVolumeClaim, bool) {
	return list[*corev1.PersistentVolumeClaim](e, "claims", e.Kube.CoreV1().PersistentVolumeClaims(e.namespace).List)
}

func (e *explainer) pvs() ([]*corev1.PersistentVolume, bool) {
	return list[*corev1.PersistentVolume](e, "PVs", e.Kube.CoreV1().PersistentVolumes().List)
}

func (e *explainer) nodes() ([]*corev1.Node, bool) {
	return list[*corev1.Node](e, "nodes", e.Kube.CoreV1().Nodes().List)
}

func (e *explainer) classes() ([]*storagev1.StorageClass, bool) {
	return list[*storagev1.StorageClass](e, "storage classes", e.Kube.StorageV1().StorageClasses().List)
}

// askNodes puts a question to those of these nodes that have not had it, all at once.
func askNodes[T any](e *explainer, question string, names ...string) {
	names = slices.DeleteFunc(slices.Clone(names), func(node string) bool { return e.cache[question+" "+node] != nil })
	for _, answer := range nodeexec.Ask[T](e.ctx, e.Nodes, names, e.Timeout, question) {
		e.cache[question+" "+answer.Node] = answer
	}
}

// askNode gives a node's answer. It notes the user's lack of rights, and leaves other errors to the caller.
func askNode[T any](e *explainer, question, node string) (T, error) {
	askNodes[T](e, question, node)
	answer, _ := e.cache[question+" "+node].(nodeexec.Answer[T])
	if errors.Is(answer.Err, nodeexec.ErrForbidden) {
		e.readable("the nodes' disks", answer.Err)
	}
	return answer.Value, answer.Err
}

var rpcNoise = regexp.MustCompile(`rpc error: code = \w+ desc = `)

// event is the message of an object's latest event with one of these reasons.
func (e *explainer) event(object metav1.Object, reasons ...string) (message string) {
	namespace := cmp.Or(object.GetNamespace(), metav1.NamespaceDefault)
	events, err := e.Kube.CoreV1().Events(namespace).List(e.ctx, metav1.ListOptions{
		FieldSelector: fields.OneTermEqualSelector("involvedObject.uid", string(object.GetUID())).String(),
	})
	if !e.readable("events", err) {
		return ""
	}
	var latest time.Time
	for _, event := range events.Items {
		at := event.LastTimestamp.Time
		if at.IsZero() {
			at = event.EventTime.Time
		}
		if event.InvolvedObject.UID == object.GetUID() && slices.Contains(reasons, event.Reason) && !at.Before(latest) {
			latest, message = at, rpcNoise.ReplaceAllString(event.Message, "")
		}
	}
	return message
}

// claimOf is the name of the claim behind one of a pod's volumes, if there is one.
func claimOf(pod *corev1.Pod, v *corev1.Volume) string {
	switch {
	case v.PersistentVolumeClaim != nil:
		return v.PersistentVolumeClaim.ClaimName
	case v.Ephemeral != nil:
		return ephemeral.VolumeClaimName(pod, v)
	}
	return ""
}

// claimsOf is claims.Of in the order of the pod's volumes, which is the order of the findings.
func claimsOf(pod *corev1.Pod) (names []string) {
	for i := range pod.Spec.Volumes {
		if name := claimOf(pod, &pod.Spec.Volumes[i]); name != "" && !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	return names
}

// boundClaims lists those of a pod's claims that are Bound.
func (e *explainer) boundClaims(pod *corev1.Pod) (bound []*corev1.PersistentVolumeClaim) {
	all, _ := e.claims()
	for _, name := range claimsOf(pod) {
		if claim := named(all, name); claim != nil && claim.Status.Phase == corev1.ClaimBound {
			bound = append(bound, claim)
		}
	}
	return bound
}

// users lists the pods that name a claim.
func (e *explainer) users(claim string) []*corev1.Pod {
	pods, _ := e.pods()
	return where(pods, func(pod *corev1.Pod) bool { return slices.Contains(claimsOf(pod), claim) })
}

func where[T any](items []T, keep func(T) bool) []T {
	return slices.DeleteFunc(slices.Clone(items), func(item T) bool { return !keep(item) })
}
