package explain

import (
	"encoding/json"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
)

const snapshotGroup = "snapshot.storage.k8s.io"

// badSource looks at the claim or snapshot of which a claim is to be a copy.
func (in *inquiry) badSource(claim *corev1.PersistentVolumeClaim) bool {
	source := claim.Spec.DataSourceRef // the API server fills it in from dataSource
	if source == nil {
		return false
	}
	namespace, group := ptr.Deref(source.Namespace, claim.Namespace), ptr.Deref(source.APIGroup, "")
	var kind, unready string
	var err error
	switch {
	case group == "" && source.Kind == "PersistentVolumeClaim":
		kind = "claim"
		unready, err = in.claimUnready(namespace, source.Name)
	case group == snapshotGroup && source.Kind == "VolumeSnapshot":
		kind = "snapshot"
		unready, err = in.snapshotUnready(namespace, source.Name)
	default:
		return in.add(Finding{
			Reason: SourceNotReady, Cause: fmt.Sprintf("Claim %s is to be filled from %s %s, which is the work of a volume populator.", claim.Name, source.Kind, source.Name),
			Remedy: "Check that the populator for that kind runs, and that the object exists.",
		})
	}
	copyOf := fmt.Sprintf("Claim %s is to be a copy of %s %s", claim.Name, kind, source.Name)
	if apierrors.IsNotFound(err) {
		return in.add(Finding{
			Reason: SourceMissing, Cause: copyOf + ", which does not exist.",
			Remedy: fmt.Sprintf("Create that %s in namespace %s, or make the claim again with another dataSource.", kind, namespace),
		})
	}
	return in.readable("the claim's source", err) && unready != "" && in.add(Finding{
		Reason: SourceNotReady, Cause: copyOf + ", which is " + unready + ".",
		Remedy:  "The copy waits for its source. See what holds that up:",
		Command: map[string]string{"claim": "kubectl localpath explain ", "snapshot": "kubectl describe volumesnapshot "}[kind] + source.Name + " -n " + namespace,
	})
}

func (in *inquiry) claimUnready(namespace, name string) (string, error) {
	source, err := in.Kube.CoreV1().PersistentVolumeClaims(namespace).Get(in.ctx, name, metav1.GetOptions{})
	if err != nil {
		return "", err
	}
	if state := status(source, string(source.Status.Phase)); state != string(corev1.ClaimBound) {
		return state, nil
	}
	return "", nil
}

func (in *inquiry) snapshotUnready(namespace, name string) (string, error) {
	text, err := in.Kube.CoreV1().RESTClient().Get().AbsPath("/apis", snapshotGroup, "v1").
		Namespace(namespace).Resource("volumesnapshots").Name(name).SetHeader("Accept", "application/json").DoRaw(in.ctx)
	if err != nil {
		return "", err
	}
	var snapshot struct {
		Status struct {
			ReadyToUse bool
			Error      struct{ Message string }
		}
	}
	switch err := json.Unmarshal(text, &snapshot); {
	case err != nil || snapshot.Status.ReadyToUse:
		return "", err
	case snapshot.Status.Error.Message != "":
		return "not ready: " + snapshot.Status.Error.Message, nil
	}
	return "not ready", nil
}
