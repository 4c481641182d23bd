package node

import (
	"errors"
	"fmt"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
)

// ShareMounts acts on the mounts of this container's parent, which is the container runtime's shim. Those are the
// mounts that the runtime checks and copies. Process 1 may have others, as on Docker Desktop.
func ShareMounts(proc string) error {
	if proc == "" {
		return errors.New("give the path of the node's /proc with --host-proc")
	}
	var shared bool
	shim, err := linux.Parent(proc)
	if err == nil {
		shared, err = shim.RootIsShared()
	}
	switch {
	case err != nil:
		// Most nodes need nothing. On the others the runtime refuses the driver's container, and says why.
		klog.ErrorS(err, "Cannot tell whether the node's / is a shared mount, so it is left as it is")
	case shared:
		klog.InfoS("The node's / is a shared mount already")
	default:
		if err := shim.ShareMounts(); err != nil {
			return fmt.Errorf("the node's / is not a shared mount, and cannot be made one from here: %w: "+
				"run `mount --make-rshared /` on the node, now and at each boot", err)
		}
		klog.InfoS("The node's / was not a shared mount: did `mount --make-rshared /`, which lasts until it reboots")
	}
	return nil
}
