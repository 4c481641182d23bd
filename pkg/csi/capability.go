package csi

import (
	"errors"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// access is what one CSI volume capability asks for.
type access struct {
	flags      volume.MountFlags
	readerOnly bool
	exclusive  bool
	block      bool
	fsType     string
}

// Every mode is accepted. Unless the volume is shared, node affinity puts all the pods on one node.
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
	case capability.GetAccessType() == nil:
		return access{}, missing("access_type")
	}
	asked.block, asked.fsType = capability.GetBlock() != nil, capability.GetMount().GetFsType()
	var err error
	asked.flags, err = volume.ParseMountFlags(capability.GetMount().GetMountFlags())
	return asked, err
}

// claimAccess is what all of a claim's capabilities ask for together.
type claimAccess struct {
	readers, writers bool
	block            bool
	fsType           string
}

func readCapabilities(capabilities []*csi.VolumeCapability) (claimAccess, error) {
	var all claimAccess
	for i, capability := range capabilities {
		asked, err := readCapability(capability)
		if err != nil {
			return claimAccess{}, err
		}
		if i > 0 && (asked.block != all.block || asked.fsType != all.fsType) {
			return claimAccess{}, volume.ErrInvalid.Errorf("the capabilities differ in access type or fs_type: " +
				"ask for one")
		}
		all.block, all.fsType = asked.block, asked.fsType
		all.readers = all.readers || asked.readerOnly
		all.writers = all.writers || !asked.readerOnly
	}
	return all, nil
}

// readClass joins a call's parameters and capabilities.
func readClass(parameters map[string]string, capabilities []*csi.VolumeCapability) (volume.Class, claimAccess, error) {
	asked, accessErr := readCapabilities(capabilities)
	class, classErr := volume.ParseClass(parameters)
	if err := errors.Join(accessErr, classErr); err != nil {
		return volume.Class{}, asked, err
	}
	class, err := class.WithAccess(asked.block, asked.fsType)
	return class, asked, err
}
