package copyin

import (
	"context"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/kube"
)

// loseNode has the node of the app and its copy die, and a person say so. Kubernetes then removes its pods.
func (w *world) loseNode(deleted bool) {
	ctx := context.Background()
	w.mu.Lock()
	w.lost, w.mounts, w.lingering, w.mayLose = "node1", nil, 0, true
	w.mu.Unlock()
	node, err := w.kube.CoreV1().Nodes().Get(ctx, w.lost, metav1.GetOptions{})
	w.must(err)
	if deleted {
		w.must(w.api.Nodes().Remove(ctx, node, nil))
	} else {
		node.Spec.Taints = []corev1.Taint{{Key: corev1.TaintNodeOutOfService, Effect: corev1.TaintEffectNoExecute}}
		node.Status.Conditions = nil
		w.must(w.api.Nodes().Update(ctx, node))
	}
	for _, pod := range w.read().pods {
		if pod.Spec.NodeName == w.lost {
			w.must(kube.IgnoreNotFound(w.api.Pods(pod.Namespace).Remove(ctx, &pod, nil)))
		}
	}
	w.settle()
}

func TestTheAppGetsBackToItsOldVolumeWhenTheNewOnesNodeIsLost(t *testing.T) {
	atEachWrite(t, []string{"data"}, func(w *world, at int) bool {
		reached := dies(w, at, func(f fault) *Request { return w.request(f, "data") })
		w.loseNode(at%2 == 0)
		records, err := w.request(nil).unfinished(context.Background())
		w.must(err)
		if len(records) > 0 && records[0].Committed {
			_ = w.run(w.request(nil, "data")) // it switches, and then waits in vain for a pod
		}
		back := undo(w.request(nil, "data"))
		back.DiscardWrites = true
		w.must(w.run(back))
		w.wantRunningOn(otherDriver)
		return reached
	})
}
