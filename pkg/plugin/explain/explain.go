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
	e := newExplainer(ctx, c, "PersistentVolumeClaim", namespace, name)
	claim, err := c.Kube.CoreV1().PersistentVolumeClaims(namespace).Get(ctx, name, metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err):
		e.report.Status = StatusMissing
		if !e.absentClaimInCopy(name) && !e.absentClaim(name) {
			return nil, fmt.Errorf("namespace %s has no claim %q: name another namespace with -n, "+
				"or see `kubectl localpath trash list`", namespace, name)
		}
	case err != nil:
		return nil, err
	default:
		e.report.Status = status(claim, string(claim.Status.Phase))
		e.claimAndPods(claim)
	}
	return e.finish()
}

// Pod explains a pod, also one that its StatefulSet could not make.
func Pod(ctx context.Context, c inventory.Cluster, namespace, name string) (*Report, error) {
	e := newExplainer(ctx, c, "Pod", namespace, name)
	pod, err := c.Kube.CoreV1().Pods(namespace).Get(ctx, name, metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err):
		e.report.Status = StatusMissing
		if !e.absentPod(name) {
			return nil, fmt.Errorf("namespace %s has no pod %q: name another namespace with -n", namespace, name)
		}
	case err != nil:
		return nil, err
	default:
		e.report.Status = status(pod, string(pod.Status.Phase))
		e.pod(pod)
	}
	return e.finish()
}

// StatefulSet explains each of a set's replicas.
func StatefulSet(ctx context.Context, c inventory.Cluster, namespace, name string) (*Report, error) {
	e := newExplainer(ctx, c, "StatefulSet", namespace, name)
	set, err := c.Kube.AppsV1().StatefulSets(namespace).Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return nil, err
	}
	e.report.Status = status(set, fmt.Sprintf("%d/%d ready", set.Status.ReadyReplicas, replicas(set)))
	e.statefulSet(set)
	return e.finish()
}

// PV explains a PersistentVolume, and its claim if it has one.
func PV(ctx context.Context, c inventory.Cluster, name string) (*Report, error) {
	pv, err := c.Kube.CoreV1().PersistentVolumes().Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return nil, err
	}
	e := newExplainer(ctx, c, "PersistentVolume", "", name)
	e.report.Status = status(pv, string(pv.Status.Phase))
	if pv.Spec.ClaimRef != nil {
		e.namespace = pv.Spec.ClaimRef.Namespace
	}
	e.pv(pv)
	return e.finish()
}

func (e *explainer) finish() (*Report, error) {
	e.selinux()
	return e.report, e.ctx.Err()
}

func status(object metav1.Object, phase string) string {
	if object.GetDeletionTimestamp() != nil {
		return statusTerminating
	}
	return phase
}

func (e *explainer) claimAndPods(claim *corev1.PersistentVolumeClaim) {
	users := e.users(claim.Name)
	e.claim(claim, users)
	if claim.Status.Phase == corev1.ClaimBound && claim.DeletionTimestamp == nil {
		for _, pod := range users {
			if pod.Status.Phase == corev1.PodPending {
				e.pod(pod)
			}
		}
	}
}

// add records a finding, once. It returns true so that a check can end on it.
func (e *explainer) add(f Finding) bool {
	if extra := len(f.Details) - maxDetails; extra > 1 {
		f.Details = append(f.Details[:maxDetails:maxDetails], fmt.Sprintf("and %d more", extra))
	}
	if !slices.ContainsFunc(e.report.Findings, func(other Finding) bool { return other.Cause == f.Cause }) {
		e.report.Findings = append(e.report.Findings, f)
	}
	return true
}

// addFailure records a step that its component has reported as failed, and tries again.
func (e *explainer) addFailure(reason Reason, who, message, format string, args ...any) bool {
	return e.add(Finding{
		Reason: reason, Cause: fmt.Sprintf(format, args...), Details: quoted(who, message),
		Remedy: "Mend what that names. It is tried again by itself.",
	})
}

// kubectl writes a command for the namespace.
func (e *explainer) kubectl(format string, args ...any) string {
	return "kubectl " + fmt.Sprintf(format, args...) + " -n " + e.namespace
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

// blocked reports whether something has been found that keeps a pod from running.
func (e *explainer) blocked() bool {
	harmless := []Reason{
		DataAtRisk, BackupFailed, BackupLate, SnapshotFailed, SnapshotLate, Unprotected, StandbyLate, InvalidProtection,
		CopyUnfinished,
	}
	return slices.ContainsFunc(e.report.Findings, func(f Finding) bool { return !slices.Contains(harmless, f.Reason) })
}

func (e *explainer) waiting(format string, args ...any) {
	e.add(Finding{Reason: Waiting, Cause: fmt.Sprintf(format, args...), Remedy: "Wait a moment, and ask again."})
}
