package kube

import corev1 "k8s.io/api/core/v1"

// Namespaces are the cluster's Namespaces.
func (c *Client) Namespaces() Resource[*corev1.Namespace, *corev1.NamespaceList] {
	return resource[corev1.Namespace, corev1.NamespaceList](c.core, "namespaces", "")
}
