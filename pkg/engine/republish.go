package engine

import (
	"errors"
	"os"
	"path"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// kubeletNote is the file beside a target from which the kubelet learns what to unpublish.
const kubeletNote = "vol_data.json"

// keepUnpublishable makes a failure one to retry, if the kubelet's target is left from before a reboot.
// After a final error a kubelet such as 1.34 deletes its note, still counts the volume as mounted,
// and so can never let the pod go.
func keepUnpublishable(targetPath string, err error) error {
	if err == nil || errors.Is(err, volume.ErrBusy) {
		return err
	}
	for _, left := range []string{targetPath, path.Join(path.Dir(targetPath), kubeletNote)} {
		if _, missing := os.Lstat(left); missing != nil {
			return err
		}
	}
	return volume.ErrOffline.Errorf("%w", err)
}
