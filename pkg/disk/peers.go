package disk

import (
	"slices"
	"strings"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// peersFile has one disk's id on each line.
const peersFile = "peers"

// Peers lists the disks that had volumes in the cluster where this one was last. It is empty if that is not known.
func (d *Disk) Peers() (peers []volume.DiskID) {
	text, _ := d.meta.ReadFile(peersFile, maxRecordBytes)
	for word := range strings.FieldsSeq(string(text)) {
		if id := volume.DiskID(word); id.Valid() {
			peers = append(peers, id)
		}
	}
	return peers
}

// SetPeers durably changes what Peers lists.
func (d *Disk) SetPeers(peers []volume.DiskID) error {
	if slices.Equal(peers, d.Peers()) {
		return nil
	}
	var text []byte
	for _, id := range peers {
		text = append(append(text, id...), '\n')
	}
	return d.meta.ReplaceFile(peersFile, text)
}
