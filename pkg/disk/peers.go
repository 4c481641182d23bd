package disk

import (
	"encoding/json"
	"slices"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const peersFile = "peers.json"

// Peers are the disks that have volumes in a cluster. Their JSON is a stored format.
type Peers struct {
	Cluster string          `json:"cluster"`
	Disks   []volume.DiskID `json:"disks"`
}

// Peers gives those of the cluster where this disk was last. It is empty if that is not known.
func (d *Disk) Peers() (peers Peers) {
	text, _ := d.meta.ReadFile(peersFile, maxRecordBytes)
	if json.Unmarshal(text, &peers) != nil {
		return Peers{}
	}
	peers.Disks = slices.DeleteFunc(peers.Disks, func(id volume.DiskID) bool { return !id.Valid() })
	return peers
}

// SetPeers durably changes what Peers gives.
func (d *Disk) SetPeers(peers Peers) error {
	if old := d.Peers(); old.Cluster == peers.Cluster && slices.Equal(old.Disks, peers.Disks) {
		return nil
	}
	text, err := json.Marshal(peers)
	if err != nil {
		return err
	}
	return d.meta.ReplaceFile(peersFile, text)
}
