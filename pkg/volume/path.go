package volume

import (
	"fmt"
	"path"
	"slices"
	"strings"
)

// MetaDir is the driver's own folder at the root of a disk, and ImagesDir a folder in it.
const (
	MetaDir   = ".localpath"
	ImagesDir = "images"
)

const (
	maxFileNameBytes = 255
	maxPathBytes     = 1024
	maxPathDepth     = 16
)

// DirectoryName is the default name of a volume's directory. The key comes first, so that a cut keeps it unique.
func DirectoryName(name string, claim Claim) string {
	directory := Key(name)
	if claim != (Claim{}) {
		directory += "_" + claim.Namespace + "_" + claim.Name
	}
	return strings.ToValidUTF8(directory[:min(len(directory), maxFileNameBytes)], "")
}

// Parents lists the directories between a volume and the root of its disk, the nearest first.
func (v *Volume) Parents() (parents []string) {
	for p := path.Dir(v.Path); p != "." && p != "/"; p = path.Dir(p) {
		parents = append(parents, p)
	}
	return parents
}

// ImagePath is the Path of an image.
func ImagePath(id ID) string { return MetaDir + "/" + ImagesDir + "/" + string(id) + ".img" }

// FixedPath is the Path of data that lies among the driver's own files, or "" for a directory that users see.
func (v *Volume) FixedPath() string {
	switch {
	case v.Snapshot:
		return SnapshotPath(v.ID)
	case v.Backend == Image:
		return ImagePath(v.ID)
	}
	return ""
}

// CheckPath refuses a Path that is the disk itself, leaves it, or enters the driver's own files.
func (v *Volume) CheckPath() error {
	if fixed := v.FixedPath(); fixed != "" {
		if v.Path != fixed || v.MadeParents != 0 {
			return fmt.Errorf("its path must be %q", fixed)
		}
		return nil
	}
	elements := strings.Split(v.Path, "/")
	if len(v.Path) > maxPathBytes || len(elements) > maxPathDepth {
		return fmt.Errorf("a path may have at most %d bytes and %d levels", maxPathBytes, maxPathDepth)
	}
	if v.MadeParents < 0 || v.MadeParents >= len(elements) {
		return fmt.Errorf("path %q does not have %d parents", v.Path, v.MadeParents)
	}
	for _, element := range elements {
		switch {
		case slices.Contains([]string{"", ".", ".."}, element) || strings.EqualFold(element, MetaDir):
			return fmt.Errorf("%q is not allowed in path %q", element, v.Path)
		case !isPathElement(element):
			return fmt.Errorf("control characters are not allowed in path %q", v.Path)
		case len(element) > maxFileNameBytes:
			return fmt.Errorf("a name in path %q is over %d bytes", v.Path, maxFileNameBytes)
		}
	}
	return nil
}
