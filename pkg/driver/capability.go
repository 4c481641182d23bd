package driver

import (
	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// access is what one CSI volume capability asks for.
type access struct {
	flags      volume.MountFlags
	readerOnly bool
	exclusive  bool
}

// Every mode is accepted. Those for many nodes work because node affinity puts all the pods on one.
var accessOfMode = map[csi.VolumeCapability_AccessMode_Mode]access{
	csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER:        {},
	csi.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER:  {},
	csi.VolumeCapability_AccessMode_SINGLE_NODE_SINGLE_WRITER: {exclusive: true},
	csi.VolumeCapability_AccessMode_SINGLE_NODE_READER_ONLY:   {readerOnly: true},
	csi.VolumeCapability_AccessMode_MULTI_NODE_READER_ONLY:    {readerOnly: true},
	csi.VolumeCapability_AccessMode_MULTI_NODE_SINGLE_WRITER:  {},
	csi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER:   {},
}

func readCapability(capability *csi.VolumeCapability) (access, error) {
	if capability == nil {
		return access{}, missing("volume_capability")
	}
	asked, known := accessOfMode[capability.GetAccessMode().GetMode()]
	switch {
	case !known:
		return access{}, missing("a known access_mode")
	case capability.GetBlock() != nil:
		return access{}, volume.ErrInvalid.Errorf("raw block volumes are not supported: use volumeMode: Filesystem")
	case capability.GetMount() == nil:
		return access{}, missing("access_type")
	}
	var err error
	asked.flags, err = volume.ParseMountFlags(capability.GetMount().GetMountFlags())
	return asked, err
}

// claimAccess is what all of a claim's capabilities ask for together.
type claimAccess struct {
	readers, writers bool
}

func readCapabilities(capabilities []*csi.VolumeCapability) (claimAccess, error) {
	var all claimAccess
	for _, capability := range capabilities {
		asked, err := readCapability(capability)
		if err != nil {
			return claimAccess{}, err
		}
		all.readers = all.readers || asked.readerOnly
		all.writers = all.writers || !asked.readerOnly
	}
	return all, nil
}
