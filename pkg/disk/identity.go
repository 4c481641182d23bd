package disk

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	identityFile  = "disk.json"
	formatVersion = 1
)

// ErrIdentity marks a path that does not hold the disk expected there. Options.Accept gets past it.
var ErrIdentity = errors.New("the disk is not there")

var errDamagedIdentity = errors.New("its " + metaDir + "/" + identityFile + " is damaged")

type identity struct {
	Format int           `json:"format"`
	ID     volume.DiskID `json:"id"`
}

// openAs opens the root and our folder in it, if they are those of the wanted disk.
func (d *Disk) openAs(want volume.DiskID) (err error) {
	if d.root, err = d.host.Resolve(d.path); err == nil {
		if d.meta, err = d.root.Sub(metaDir); err == nil {
			d.id, err = readIdentity(d.meta)
		}
	}
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return fmt.Errorf("%w: it is not mounted, or was erased", ErrIdentity)
	case errors.Is(err, errDamagedIdentity):
		return fmt.Errorf("%w: %w", ErrIdentity, err)
	case err == nil && d.id != want:
		return fmt.Errorf("%w: disk %s is in the place of disk %s", ErrIdentity, d.id, want)
	}
	return err
}

func readIdentity(meta *linux.Dir) (volume.DiskID, error) {
	data, err := meta.ReadFile(identityFile, maxRecordBytes)
	if err != nil {
		return "", err
	}
	var found identity
	err = json.Unmarshal(data, &found)
	if found.Format > formatVersion {
		return "", fmt.Errorf("it has format %d and this driver reads up to %d: upgrade the driver", found.Format,
			formatVersion)
	}
	if err != nil || found.Format < 1 || !found.ID.Valid() {
		return "", errDamagedIdentity
	}
	return found.ID, nil
}

// establishIdentity reads the disk's identity, or gives it one.
// A disk that has records and has lost its identity gets the one in those records, and only if mend is set.
func (d *Disk) establishIdentity(mend bool) (err error) {
	d.id, err = readIdentity(d.meta)
	if !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, errDamagedIdentity) {
		return err
	}
	if d.id, err = d.identityInRecords(); err != nil {
		return err
	}
	if d.id == "" {
		d.id = volume.NewDiskID()
	} else if !mend {
		return fmt.Errorf("%w: it has volumes, but %w", ErrIdentity, errDamagedIdentity)
	}
	data, err := json.Marshal(identity{Format: formatVersion, ID: d.id})
	if err != nil {
		return err
	}
	return d.meta.ReplaceFile(identityFile, append(data, '\n'))
}

// identityInRecords is the identity that most records name, or empty if there are none.
func (d *Disk) identityInRecords() (volume.DiskID, error) {
	records, err := d.meta.Sub(volumesDir)
	if err != nil {
		return "", linux.IgnoreMissing(err)
	}
	defer records.Close()
	names, err := records.Names()
	if err != nil {
		return "", err
	}
	votes := map[volume.DiskID]int{"": 0}
	for _, name := range names {
		if v, err := readRecord(records, name); err == nil {
			votes[v.ID.Disk()]++
		}
	}
	return slices.MaxFunc(slices.Sorted(maps.Keys(votes)), func(a, b volume.DiskID) int {
		return votes[a] - votes[b]
	}), nil
}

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
