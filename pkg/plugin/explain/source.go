package explain

import (
	"fmt"
	"regexp"
	"slices"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	snapshotGroup = "snapshot.storage.k8s.io"
	// csi-provisioner sets this on a snapshot when a restore begins. Only such a restore goes on after a deletion.
	restoreFinalizer = "provisioner.storage.kubernetes.io/volumesnapshot-as-source-protection"
)

var (
	copyProgress = regexp.MustCompile(`still copying \((.*?)\)`)
	copyWaits    = regexp.MustCompile(`the copy waits for its source: (.*)`)
	backupWaits  = regexp.MustCompile(`(?s)since it may have a backup: (.*?)(?:\. For a volume without that.*)?$`)
	sidecarNoise = regexp.MustCompile(`(?s)^.*?"rpc error: code = \w+ desc = (.*)"$`)
)

// source is the claim or snapshot of which a claim is to be a copy.
type source struct {
	unready string // what it is, if it cannot be copied yet
	details []string
}

// badSource says what keeps a claim from being copied from its source.
func (e *explainer) badSource(claim *corev1.PersistentVolumeClaim) bool {
	ref := claim.Spec.DataSourceRef // the API server fills it in from dataSource
	if ref == nil {
		return claims.HasDroppedSource(claim) && e.add(Finding{
			Reason: SourceMissing, Cause: fmt.Sprintf("Claim %s gets no volume: %s.", claim.Name, claims.DroppedSource),
			Remedy: "Make the claim again with a source in its own namespace, and no namespace in dataSourceRef. " +
				"`kubectl localpath export` and `import` copy a volume to another namespace.",
		})
	}
	namespace, group := ptr.Deref(ref.Namespace, claim.Namespace), ptr.Deref(ref.APIGroup, "")
	var kind, look string
	var from source
	var err error
	switch {
	case group == "" && ref.Kind == "PersistentVolumeClaim":
		kind, look = "claim", "localpath explain"
		from, err = e.sourceClaim(namespace, ref.Name)
	case group == snapshotGroup && ref.Kind == "VolumeSnapshot":
		kind, look = "snapshot", "describe volumesnapshot"
		from, err = e.sourceSnapshot(namespace, ref.Name)
	default:
		return e.add(Finding{
			Reason: SourceNotReady, Cause: fmt.Sprintf("Claim %s is to be filled from %s %s, "+
				"which is the work of a volume populator.", claim.Name, ref.Kind, ref.Name),
			Remedy: "Check that the populator for that kind runs, and that the object exists.",
		})
	}
	copyOf := fmt.Sprintf("Claim %s is to be a copy of %s %s", claim.Name, kind, ref.Name)
	switch {
	case apierrors.IsNotFound(err):
		return e.add(Finding{
			Reason: SourceMissing, Cause: copyOf + ", which does not exist.",
			Remedy: fmt.Sprintf("Create that %s in namespace %s, or make the claim again with another dataSource.",
				kind, namespace),
		})
	case !e.readable("the claim's source", err):
		return false
	case from.unready == statusTerminating:
		return e.add(Finding{
			Reason: SourceMissing, Cause: copyOf + ", which is being deleted.",
			Remedy: "No copy of it can begin now. Delete this claim, and make it again with another dataSource.",
		})
	case from.unready != "":
		return e.add(Finding{
			Reason: SourceNotReady, Cause: copyOf + ", which is " + from.unready + ".", Details: from.details,
			Remedy:  "The copy waits for its source. See what holds that up:",
			Command: fmt.Sprintf("kubectl %s %s -n %s", look, ref.Name, namespace),
		})
	}
	return false
}

func (e *explainer) sourceClaim(namespace, name string) (from source, err error) {
	claim, err := e.Kube.CoreV1().PersistentVolumeClaims(namespace).Get(e.ctx, name, metav1.GetOptions{})
	if err != nil {
		return from, err
	}
	if state := status(claim, string(claim.Status.Phase)); state != string(corev1.ClaimBound) {
		from.unready = state
	}
	return from, nil
}

func (e *explainer) sourceSnapshot(namespace, name string) (from source, err error) {
	snapshot, err := e.API.Snapshots(namespace).Get(e.ctx, name)
	if err != nil {
		return from, err
	}
	status := ptr.Deref(snapshot.Status, snapshotv1.VolumeSnapshotStatus{})
	switch {
	case snapshot.DeletionTimestamp != nil && !slices.Contains(snapshot.Finalizers, restoreFinalizer):
		from.unready = statusTerminating
	case !ptr.Deref(status.ReadyToUse, false):
		from.unready, from.details = "not ready", whyNotReady(status)
	}
	return from, nil
}

func whyNotReady(status snapshotv1.VolumeSnapshotStatus) []string {
	switch {
	case status.Error != nil && status.Error.Message != nil:
		return quoted("Its status", sidecarNoise.ReplaceAllString(*status.Error.Message, "$1"))
	case status.BoundVolumeSnapshotContentName == nil:
		return []string{"No snapshot-controller has taken it up. The cluster needs one: see docs/install.md."}
	}
	return []string{
		"It is being copied, unless its volume's node is down or the driver was installed without snapshots.",
	}
}

// waitsForBackup knows the driver's message for a claim whose backups cannot be read.
func (e *explainer) waitsForBackup(claim *corev1.PersistentVolumeClaim, message string) bool {
	why := backupWaits.FindStringSubmatch(message)
	return why != nil && e.add(Finding{
		Reason: SourceNotReady, Cause: fmt.Sprintf("Claim %s waits, since it may have a backup.", claim.Name),
		Details: quoted("The driver", why[1]),
		Remedy: "Mend what that names, and it is restored by itself. For a volume without the backup's data, " +
			"annotate the claim with " + volume.DriverName + "/restore=never.",
	})
}

// copyUnderWay finds a copy's progress, or its wait for another node, which the provisioner reports as a failure.
func (e *explainer) copyUnderWay(claim *corev1.PersistentVolumeClaim, message string) bool {
	if progress := copyProgress.FindStringSubmatch(message); progress != nil {
		doing := "copied from its source"
		if claim.Spec.DataSourceRef == nil {
			doing = "restored from its backup, if it has one"
		}
		e.waiting("Claim %s is being %s: %s.", claim.Name, doing, progress[1])
		return true
	}
	why := copyWaits.FindStringSubmatch(message)
	return why != nil && e.add(Finding{
		Reason: SourceNotReady, Cause: fmt.Sprintf("The source of claim %s is out of reach.", claim.Name),
		Details: quoted("The driver", why[1]),
		Remedy: "Bring the source's node and disk back, and the copy is made by itself. " +
			"Or make the claim again with another dataSource.",
	})
}
