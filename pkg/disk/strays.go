package disk

import (
	"path"
	"slices"
	"strings"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Strays lists the paths on the disk that belong to none of the volumes at the given paths.
// It looks inside a directory only if that leads to a volume.
func (d *Disk) Strays(volumePaths []string) ([]string, error) {
	known := map[string]bool{metaDir: true, "lost+found": true}
	folders := []string{".", path.Join(metaDir, volume.ImagesDir)}
	for _, p := range volumePaths {
		known[p] = true
		if strings.HasPrefix(p, metaDir+"/") {
			continue
		}
		for p = path.Dir(p); p != "." && !known[p]; p = path.Dir(p) {
			known[p] = true
			folders = append(folders, p)
		}
	}
	var strays []string
	for _, folder := range folders {
		dir, err := d.root.Sub(folder)
		if err != nil {
			continue // its volumes report that themselves
		}
		names, err := dir.Names()
		dir.Close()
		if err != nil {
			return nil, err
		}
		for _, name := range names {
			if p := path.Join(folder, name); !known[p] {
				strays = append(strays, p)
			}
		}
	}
	slices.Sort(strays)
	return strays, nil
}
