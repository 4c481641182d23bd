package move

import (
	"context"
	"crypto/sha256"
	"sync"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/peers"
	"github.com/localpath-csi/localpath-csi/pkg/node/records"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Plugin says which node plugin this is.
type Plugin struct {
	Node, Namespace, Pod string
}

// Serve has an endpoint answer for moves, and gives the function that carries them out until its context ends.
func Serve(endpoint Endpoint, client *kube.Client, e Engine, self Plugin) func(context.Context) {
	journals := client.ConfigMaps(self.Namespace)
	a := New(Options{
		Node: self.Node, Engine: e, Endpoint: endpoint, Journals: journals, Volumes: client.Volumes(),
		NodeName: peers.Directory{Client: client, Namespace: self.Namespace}.NodeName,
		Annotate: func(ctx context.Context, key string, value *string) error {
			return peers.Annotate(ctx, client, self.Namespace, self.Pod, key, value)
		},
		Warn: func(ctx context.Context, id volume.ID, message string) error {
			const reason = "MoveLeftCopy"
			about := corev1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: self.Node, UID: types.UID(self.Node)}
			return records.Warn(ctx, client, sha256.Sum256([]byte(reason+id)), about, reason, message)
		},
	})
	return func(ctx context.Context) {
		var running sync.WaitGroup
		running.Go(func() { a.Run(ctx) })
		journals.Run(ctx, kube.Reconciler[*corev1.ConfigMap]{
			Job: "move volumes", Labels: movestore.Label,
			Reconcile: func(_ context.Context, stored *corev1.ConfigMap) error {
				a.Notice(ctx, stored)
				return nil
			},
		})
		running.Wait()
	}
}
