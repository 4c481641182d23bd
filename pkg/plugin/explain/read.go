package explain

import (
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

// inquiry is the making of one Report. It reads each thing once, and only when a check needs it.
type inquiry struct {
	ctx context.Context
	inventory.Cluster
	namespace string
	report    *Report
	read      map[string]any // lists and nodes' answers; nil for one that could not be had
}

func newInquiry(ctx context.Context, c inventory.Cluster, kind, namespace, name string) *inquiry {
	return &inquiry{ctx: ctx, Cluster: c, namespace: namespace, read: map[string]any{}, report: &Report{
		Kind: kind, Namespace: namespace, Name: name, Findings: []Finding{}, Volumes: []Chain{}, Unchecked: []string{},
	}}
}

// readable notes a failure to read something.
func (in *inquiry) readable(what string, err error) bool {
	if err == nil {
		return true
	}
	note := what + " (" + err.Error() + ")"
	if apierrors.IsForbidden(err) || errors.Is(err, nodeexec.ErrForbidden) {
		note = what + " (not allowed)"
	}
	if !slices.Contains(in.report.Unchecked, note) {
		in.report.Unchecked = append(in.report.Unchecked, note)
	}
	return false
}

// list gives the items of a kind, and whether they could be read.
func list[Item runtime.Object, List runtime.Object](
	in *inquiry, what string, fetch func(context.Context, metav1.ListOptions) (List, error),
) (items []Item, known bool) {
	if cached, tried := in.read[what]; tried {
		items, known = cached.([]Item)
		return items, known
	}
	in.read[what] = nil
	all, err := fetch(in.ctx, metav1.ListOptions{})
	if err == nil {
		err = meta.EachListItem(all, func(object runtime.Object) error {
			if item, fits := object.(Item); fits {
				items = append(items, item)
			}
			return nil
		})
	}
	if !in.readable(what, err) {
		return nil, false
	}
	in.read[what] = items
	return items, true
}

func named[Item metav1.Object](items []Item, name string) (found Item) {
	if i := slices.IndexFunc(items, func(item Item) bool { return item.GetName() == name }); i >= 0 {
		found = items[i]
	}
	return found
}

func (in *inquiry) pods() ([]*corev1.Pod, bool) {
	return list[*corev1.Pod](in, "pods", in.Kube.CoreV1().Pods(in.namespace).List)
}

func (in *inquiry) claims() ([]*corev1.PersistentVolumeClaim, bool) {
	return list[*corev1.PersistentVolumeClaim](in, "claims", in.Kube.CoreV1().PersistentVolumeClaims(in.namespace).List)
}

func (in *inquiry) pvs() ([]*corev1.PersistentVolume, bool) {
	return list[*corev1.PersistentVolume](in, "PVs", in.Kube.CoreV1().PersistentVolumes().List)
}

func (in *inquiry) nodes() ([]*corev1.Node, bool) {
	return list[*corev1.Node](in, "nodes", in.Kube.CoreV1().Nodes().List)
}

func (in *inquiry) classes() ([]*storagev1.StorageClass, bool) {
	return list[*storagev1.StorageClass](in, "storage classes", in.Kube.StorageV1().StorageClasses().List)
}

// askNodes puts a question to those of these nodes that have not had it, all at once.
func askNodes[T any](in *inquiry, question string, names ...string) {
	names = slices.DeleteFunc(slices.Clone(names), func(node string) bool { return in.read[question+" "+node] != nil })
	for _, answer := range nodeexec.Ask[T](in.ctx, in.Nodes, names, in.Timeout, question) {
		in.read[question+" "+answer.Node] = answer
	}
}

// askNode gives a node's answer. An error other than the user's lack of rights is itself news about the node.
func askNode[T any](in *inquiry, question, node string) (T, error) {
	askNodes[T](in, question, node)
	answer, _ := in.read[question+" "+node].(nodeexec.Answer[T])
	if errors.Is(answer.Err, nodeexec.ErrForbidden) {
		in.readable("the nodes' disks", answer.Err)
	}
	return answer.Value, answer.Err
}

var rpcNoise = regexp.MustCompile(`rpc error: code = \w+ desc = `)

// event is the message of an object's latest event with one of these reasons.
func (in *inquiry) event(object metav1.Object, reasons ...string) (message string) {
	namespace := object.GetNamespace()
	if namespace == "" {
		namespace = metav1.NamespaceDefault
	}
	events, err := in.Kube.CoreV1().Events(namespace).List(in.ctx, metav1.ListOptions{
		FieldSelector: fields.OneTermEqualSelector("involvedObject.uid", string(object.GetUID())).String(),
	})
	if !in.readable("events", err) {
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

func claimsOf(pod *corev1.Pod) (names []string) {
	for i := range pod.Spec.Volumes {
		if name := claimOf(pod, &pod.Spec.Volumes[i]); name != "" && !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	return names
}

// users lists the pods that name a claim.
func (in *inquiry) users(claim string) []*corev1.Pod {
	pods, _ := in.pods()
	return where(pods, func(pod *corev1.Pod) bool { return slices.Contains(claimsOf(pod), claim) })
}

func where[T any](items []T, keep func(T) bool) []T {
	return slices.DeleteFunc(slices.Clone(items), func(item T) bool { return !keep(item) })
}
