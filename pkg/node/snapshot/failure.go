package snapshot

import (
	"context"
	"regexp"
	"strconv"
	"strings"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"k8s.io/utils/ptr"

	"github.com/localpath-csi/localpath-csi/pkg/kube"
)

var (
	// csi-snapshotter ends its message with the driver's error, and quotes that if it came from CreateSnapshot.
	quotedError = regexp.MustCompile(`"rpc error: .*"$`)
	rpcError    = regexp.MustCompile(`(?s)rpc error: code = (\w+) desc = (.*)`)
	figures     = regexp.MustCompile(`\d[\d.]* ?\w*`)
)

// reportFailure repeats a content's error as an event on its VolumeSnapshot. The stock event is on the content,
// which the snapshot's owner may have no right to read.
func (r Router) reportFailure(ctx context.Context, content *snapshotv1.VolumeSnapshotContent) error {
	if content.Status == nil || content.Status.Error == nil {
		return nil
	}
	cause, about := causeOf(ptr.Deref(content.Status.Error.Message, "")), content.Spec.VolumeSnapshotRef
	if cause == "" || about.UID == "" || content.DeletionTimestamp != nil {
		return nil
	}
	about.APIVersion, about.Kind = "snapshot.storage.k8s.io/v1", "VolumeSnapshot"
	// Retries that fail alike, but for their figures, make one event.
	warning := kube.NewWarning(about, "SnapshotFailed", cause, about.UID, figures.ReplaceAllString(cause, ""))
	return r.Client.Raise(ctx, warning)
}

// causeOf is the driver's own words in a content's error, or "" if the error will pass by itself.
// It goes by the text, since that is all that csi-snapshotter keeps of an error.
func causeOf(message string) string {
	if plain, err := strconv.Unquote(quotedError.FindString(message)); err == nil {
		message = plain
	}
	parts := rpcError.FindStringSubmatch(message)
	switch {
	case parts == nil && strings.Contains(message, "snapshot controller failed to update"):
		return ""
	case parts == nil:
		return message
	case parts[1] == "Aborted" || parts[1] == "DeadlineExceeded" || parts[1] == "Canceled":
		return ""
	default:
		return parts[2]
	}
}
