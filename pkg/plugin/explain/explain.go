package explain

import (
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
)

// StatusMissing is the Status of an object that does not exist.
const StatusMissing = "Missing"

const (
	statusTerminating = "Terminating"
	maxDetails        = 12
)

// Claim explains a claim, also one that was refused or whose PV outlives it.
func Claim(ctx context.Context, c inventory.Cluster, namespace, name string) (*Report, error) {
	in := newInquiry(ctx, c, "PersistentVolumeClaim", namespace, name)
	claim, err := c.Kube.CoreV1().PersistentVolumeClaims(namespace).Get(ctx, name, metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err):
		in.report.Status = StatusMissing
		if !in.absentClaim(name) {
			return nil, fmt.Errorf("namespace %s has no claim %q: name another namespace with -n, "+
				"or see `kubectl localpath trash list`", namespace, name)
		}
	case err != nil:
		return nil, err
	default:
		in.report.Status = status(claim, string(claim.Status.Phase))
		in.claimAndPods(claim)
	}
	in.selinux()
	return in.report, ctx.Err()
}

// Pod explains a pod, also one that its StatefulSet could not make.
func Pod(ctx context.Context, c inventory.Cluster, namespace, name string) (*Report, error) {
	in := newInquiry(ctx, c, "Pod", namespace, name)
	pod, err := c.Kube.CoreV1().Pods(namespace).Get(ctx, name, metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err):
		in.report.Status = StatusMissing
		if !in.absentPod(name) {
			return nil, fmt.Errorf("namespace %s has no pod %q: name another namespace with -n", namespace, name)
		}
	case err != nil:
		return nil, err
	default:
		in.report.Status = status(pod, string(pod.Status.Phase))
		in.pod(pod)
	}
	in.selinux()
	return in.report, ctx.Err()
}

// StatefulSet explains each of a set's replicas.
func StatefulSet(ctx context.Context, c inventory.Cluster, namespace, name string) (*Report, error) {
	in := newInquiry(ctx, c, "StatefulSet", namespace, name)
	set, err := c.Kube.AppsV1().StatefulSets(namespace).Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return nil, err
	}
	in.report.Status = status(set, fmt.Sprintf("%d/%d ready", set.Status.ReadyReplicas, replicas(set)))
	in.statefulSet(set)
	in.selinux()
	return in.report, ctx.Err()
}

// PV explains a PersistentVolume, and its claim if it has one.
func PV(ctx context.Context, c inventory.Cluster, name string) (*Report, error) {
	pv, err := c.Kube.CoreV1().PersistentVolumes().Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return nil, err
	}
	in := newInquiry(ctx, c, "PersistentVolume", "", name)
	in.report.Status = status(pv, string(pv.Status.Phase))
	if pv.Spec.ClaimRef != nil {
		in.namespace = pv.Spec.ClaimRef.Namespace
	}
	in.pv(pv)
	in.selinux()
	return in.report, ctx.Err()
}

func status(object metav1.Object, phase string) string {
	if object.GetDeletionTimestamp() != nil {
		return statusTerminating
	}
	return phase
}

func (in *inquiry) claimAndPods(claim *corev1.PersistentVolumeClaim) {
	users := in.users(claim.Name)
	in.claim(claim, users)
	if claim.Status.Phase == corev1.ClaimBound && claim.DeletionTimestamp == nil {
		for _, pod := range users {
			if pod.Status.Phase == corev1.PodPending {
				in.pod(pod)
			}
		}
	}
}

// add records a finding, once. It returns true so that a check can end on it.
func (in *inquiry) add(f Finding) bool {
	if extra := len(f.Details) - maxDetails; extra > 1 {
		f.Details = append(f.Details[:maxDetails:maxDetails], fmt.Sprintf("and %d more", extra))
	}
	if !slices.ContainsFunc(in.report.Findings, func(other Finding) bool { return other.Cause == f.Cause }) {
		in.report.Findings = append(in.report.Findings, f)
	}
	return true
}

// kubectl writes a command for the namespace.
func (in *inquiry) kubectl(format string, args ...any) string {
	return "kubectl " + fmt.Sprintf(format, args...) + " -n " + in.namespace
}

// quoted makes details of another component's message, which may be empty or have several lines.
func quoted(who, message string) []string {
	if message == "" {
		return nil
	}
	return []string{who + " says: " + strings.Join(strings.Fields(message), " ")}
}

func podNames(pods []*corev1.Pod) (names []string) {
	for _, pod := range pods {
		names = append(names, pod.Name)
	}
	return names
}
