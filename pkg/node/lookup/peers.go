package lookup

import (
	"context"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// The engine asks each time it looks at a refused disk, and calls wait meanwhile.
const (
	peerPatience = 2 * time.Second
	peerMemory   = 10 * time.Second
)

// Running gives a function that reports whether a node may still have its disks: its Node exists, Ready or not, or a PV
// names it. Nothing on a disk tells one that has moved from its copy, so only a person can give it to another node.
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
	_, err := client.Nodes().Get(ctx, name)
	known := err == nil
	if apierrors.IsNotFound(err) {
		known, err = hasPVs(ctx, client, name)
	}
	if err != nil {
		klog.ErrorS(err, "Cannot tell whether a disk's last node is in the cluster, and assuming that it is",
			"node", name)
	}
	return known || err != nil
}

func hasPVs(ctx context.Context, client *kube.Client, node string) (bool, error) {
	for options := (metav1.ListOptions{Limit: 500}); ; {
		page, err := client.Volumes().List(ctx, options)
		if err != nil {
			return false, err
		}
		for i := range page.Items {
			if pvinfo.PinnedTo(&page.Items[i]) == volume.TopologyValue(node) {
				return true, nil
			}
		}
		if options.Continue = page.Continue; options.Continue == "" {
			return false, nil
		}
	}
}
