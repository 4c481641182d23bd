package explain

import (
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// waitsForItsData knows the provisioner's message for a claim that must not start empty.
func (in *inquiry) waitsForItsData(claim *corev1.PersistentVolumeClaim, message string) bool {
	return strings.Contains(message, volume.StartEmpty) && strings.Contains(message, "localpath recover") &&
		in.add(Finding{
			Reason: Recoverable,
			Cause: fmt.Sprintf("Claim %s waits, since a node has the data of an earlier claim of that name.",
				claim.Name),
			Details: quoted("The provisioner", message),
			Remedy:  "To give it that data:", Command: in.kubectl("localpath recover %s", claim.Name),
		})
}
