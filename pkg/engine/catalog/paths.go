package catalog

import (
	"path"
	"slices"
	"strings"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// pathIndex says which volume owns each path on a disk. A path is owned for as long as its record exists.
type pathIndex struct {
	owners map[string]string          // a volume's path, to its key
	below  map[string]map[string]bool // a parent of volumes, to their keys
	made   map[string]int             // a parent, to how many volumes count it as made by the driver
}

// overlap gives the key of a volume that is at, above or below p, or "" if there is none.
func (x *pathIndex) overlap(p string) string {
	for key := range x.below[p] {
		return key
	}
	for ; p != "."; p = path.Dir(p) {
		if key := x.owners[p]; key != "" {
			return key
		}
	}
	return ""
}

func (x *pathIndex) add(v *volume.Volume) {
	x.owners[v.Path] = v.ID.Key()
	for i, p := range v.Parents() {
		if i < v.MadeParents {
			x.made[p]++
		}
		if x.below[p] == nil {
			x.below[p] = map[string]bool{}
		}
		x.below[p][v.ID.Key()] = true
	}
}

func (x *pathIndex) remove(v *volume.Volume) {
	delete(x.owners, v.Path)
	for i, p := range v.Parents() {
		if i < v.MadeParents {
			x.made[p]--
		}
		delete(x.below[p], v.ID.Key())
		if len(x.below[p]) == 0 {
			delete(x.below, p)
			delete(x.made, p)
		}
	}
}

// HostPath is where the host has a volume's data.
func (c *Catalog) HostPath(v *volume.Volume) string { return c.Disk.Path() + "/" + v.Path }

// Owner gives the key of the volume at a path of the disk, or "".
func (c *Catalog) Owner(p string) string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.paths.owners[p]
}

// VolumeAround names the volume that a host path lies in, or gives "".
func (c *Catalog) VolumeAround(hostPath string) string {
	inside, isInside := strings.CutPrefix(hostPath, c.Disk.Path()+"/")
	if !isInside {
		return ""
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, p := range slices.Concat([]string{path.Clean(inside)}, (&volume.Volume{Path: inside}).Parents()) {
		if key := c.paths.owners[p]; key != "" {
			return NameOf(c.entries[key].Volume)
		}
	}
	return ""
}

// Claim adds v to memory as the owner of its path, unless that overlaps another volume's.
func (c *Catalog) Claim(v *volume.Volume) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	err := c.overlapError(v)
	if err == nil {
		c.insert(v)
	}
	return err
}

// CheckOverlap says why Claim would fail now.
func (c *Catalog) CheckOverlap(v *volume.Volume) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.overlapError(v)
}

// overlapError names the volume that is in v's way. The caller holds c.mu.
func (c *Catalog) overlapError(v *volume.Volume) error {
	key := c.paths.overlap(v.Path)
	if key == "" {
		return nil
	}
	owner, fix := c.entries[key].Volume, "give each claim a directory of its own"
	if owner.Path == v.Path {
		fix += `, or let a new claim take over an old one's with reuseDirectory: "true"`
	}
	return volume.ErrRefused.Errorf("%s overlaps volume %s: %s", c.HostPath(v), NameOf(owner), fix)
}

// OccupiedError refuses a path at which something lies that no record names.
func (c *Catalog) OccupiedError(v *volume.Volume) error {
	return volume.ErrRefused.Errorf(`%s exists on node %s and belongs to no volume: move it away, `+
		`or take it over with reuseDirectory: "true"`, c.HostPath(v), c.Node.Name)
}

// PlanParents sets v.MadeParents: those that are missing, or that the driver made for another volume, are its to
// remove. It reports whether one of the other parents holds no volume of ours.
func (c *Catalog) PlanParents(v *volume.Volume) (foreign bool, err error) {
	v.MadeParents = 0
	if v.FixedPath() != "" {
		return false, nil
	}
	// Else a parent could be seen on the disk, and its last volume be gone before the index is asked.
	c.parents.RLock()
	defer c.parents.RUnlock()
	for i, p := range v.Parents() {
		exists, err := c.Disk.Exists(p)
		if err != nil {
			return false, err
		}
		c.mu.Lock()
		made, known := c.paths.made[p] > 0, len(c.paths.below[p]) > 0
		c.mu.Unlock()
		if (!exists || made) && v.MadeParents == i {
			v.MadeParents++
		}
		foreign = foreign || (exists && !known)
	}
	return foreign, nil
}
