package node

import (
	"context"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/cluster/kube"
)

// The engine asks each time it looks at a refused disk, and calls wait meanwhile.
const (
	peerPatience = 2 * time.Second
	peerMemory   = 10 * time.Second
)

// Running gives a function that reports whether a Node exists and is Ready.
// If the API server cannot say, the answer is yes: that leaves the other node's disk alone.
func Running(client *kube.Client) func(name string) bool {
	type answer struct {
		running bool
		at      time.Time
	}
	var mu sync.Mutex
	answers := map[string]answer{}
	return func(name string) bool {
		mu.Lock()
		defer mu.Unlock()
		if time.Since(answers[name].at) > peerMemory {
			answers[name] = answer{running: running(client, name), at: time.Now()}
		}
		return answers[name].running
	}
}

func running(client *kube.Client, name string) bool {
	if len(validation.IsDNS1123Subdomain(name)) > 0 {
		return false // the disk was used without Kubernetes: no Node has such a name
	}
	ctx, cancel := context.WithTimeout(context.Background(), peerPatience)
	defer cancel()
	node, err := client.Nodes().Get(ctx, name)
	switch {
	case apierrors.IsNotFound(err):
		return false
	case err != nil:
		klog.ErrorS(err, "Cannot tell whether a disk's last node still runs, and assuming that it does", "node", name)
		return true
	}
	return slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
		return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
	})
}
