package snapshot

import (
	"context"
	"crypto/sha256"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/node/records"
)

var (
	// csi-snapshotter ends its message with the driver's error, and quotes that if it came from CreateSnapshot.
	quotedError = regexp.MustCompile(`"rpc error: .*"$`)
	rpcError    = regexp.MustCompile(`(?s)rpc error: code = (\w+) desc = (.*)`)
	figures     = regexp.MustCompile(`\d[\d.]* ?\w*`)
)

// reportFailure repeats a content's error as an event on its VolumeSnapshot. The stock event is on the content,
// which the snapshot's owner may have no right to read.
func (r Router) reportFailure(ctx context.Context, content *kube.VolumeSnapshotContent) error {
	cause, about := causeOf(content.Status.Error.Message), content.Spec.Snapshot
	if cause == "" || about.UID == "" || content.DeletionTimestamp != nil {
		return nil
	}
	about.APIVersion, about.Kind = "snapshot.storage.k8s.io/v1", "VolumeSnapshot"
	// Retries that fail alike, but for their figures, make one event.
	identity := sha256.Sum256(fmt.Append(nil, about.UID, figures.ReplaceAllString(cause, "")))
	return records.Warn(ctx, r.Client, identity, about, "SnapshotFailed", cause)
}

// causeOf is the driver's own words in a content's error, or "" if the error will pass by itself.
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
