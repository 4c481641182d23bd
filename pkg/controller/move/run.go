package move

import (
	"context"
	"sync"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
)

// Run carries out the moves of a namespace until ctx ends.
func Run(ctx context.Context, client *kube.Client, namespace string) {
	c := &Controller{
		Journals: client.ConfigMaps(namespace),
		Rebind:   pvswap.Through(client, namespace),
		Pods:     func(namespace string) Pods { return client.Pods(namespace) },
		Node:     client.Nodes().Get,
		Raise: func(ctx context.Context, event *corev1.Event) error {
			return client.Events(event.Namespace).Create(ctx, event)
		},
	}
	var watches sync.WaitGroup
	watches.Go(func() {
		client.Pods(namespace).Run(ctx, kube.Reconciler[*corev1.Pod]{
			Job: "hear of moves", Labels: "app.kubernetes.io/name=localpath-csi,app.kubernetes.io/component=node",
			Reconcile: func(_ context.Context, pod *corev1.Pod) error {
				c.Hear(pod)
				return nil
			},
		})
	})
	client.ConfigMaps(namespace).Run(ctx, kube.Reconciler[*corev1.ConfigMap]{
		Job: "move volumes", Labels: movestore.Label,
		Reconcile: func(_ context.Context, stored *corev1.ConfigMap) error {
			c.Notice(ctx, stored)
			return nil
		},
	})
	watches.Wait()
	c.Wait()
}
