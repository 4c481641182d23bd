package kube

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// NodeRef is the subject of an event about a Node. It has the name in the UID's place, as the kubelet's events do,
// which is where kubectl describe looks.
func NodeRef(name string) corev1.ObjectReference {
	return corev1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: name, UID: types.UID(name)}
}

// ClaimRef is the subject of an event about a claim.
func ClaimRef(namespace, name string, uid types.UID) corev1.ObjectReference {
	return corev1.ObjectReference{
		APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: namespace, Name: name, UID: uid,
	}
}

// NewEvent makes an event of the driver's, which has no name yet.
func NewEvent(about corev1.ObjectReference, eventType, reason, message string) *corev1.Event {
	now := metav1.Now()
	return &corev1.Event{
		InvolvedObject: about, Type: eventType, Reason: reason, Message: message,
		Source: corev1.EventSource{Component: volume.DriverName}, Count: 1, FirstTimestamp: now, LastTimestamp: now,
	}
}

// NewWarning makes a Warning event that is named for its identity, so the API server holds one such at a time.
func NewWarning(about corev1.ObjectReference, reason, message string, identity ...any) *corev1.Event {
	event, sum := NewEvent(about, corev1.EventTypeWarning, reason, message), sha256.Sum256(fmt.Append(nil, identity...))
	event.Name = fmt.Sprintf("%s.%x", volume.DriverName, sum[:12])
	return event
}

// Raise creates an event in its subject's namespace. It also succeeds if one of that name exists.
func (c *Client) Raise(ctx context.Context, event *corev1.Event) error {
	namespace := cmp.Or(event.InvolvedObject.Namespace, metav1.NamespaceDefault)
	return IgnoreExists(c.Events(namespace).Create(ctx, event))
}
