package engine

import (
	"path"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// pathIndex says which volume owns each path on a disk. A path is owned for as long as its record exists.
type pathIndex struct {
	owners map[string]string          // a volume's path, to its key
	below  map[string]map[string]bool // a parent of volumes, to their keys
	made   map[string]int             // a parent, to how many volumes count it as made by the driver
}

func newPathIndex() pathIndex {
	return pathIndex{owners: map[string]string{}, below: map[string]map[string]bool{}, made: map[string]int{}}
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
		if delete(x.below[p], v.ID.Key()); len(x.below[p]) == 0 {
			delete(x.below, p)
			delete(x.made, p)
		}
	}
}
