package volume

import (
	"maps"
	"slices"
	"strings"
)

// MountFlags are the options of one mount of a volume.
type MountFlags uint

// A mount has these on top of the disk's own flags. At most one of the last three is set.
const (
	ReadOnly MountFlags = 1 << iota
	NoSuid
	NoDev
	NoExec
	NoDirAtime
	NoAtime
	RelAtime
	StrictAtime

	anyAtime = NoAtime | RelAtime | StrictAtime
)

// Only options of a single mount are here. Those of a filesystem would change it for every volume on the disk.
var mountOptions = map[string]struct{ set, clear MountFlags }{
	"defaults":    {},
	"ro":          {set: ReadOnly},
	"rw":          {clear: ReadOnly},
	"nosuid":      {set: NoSuid},
	"suid":        {clear: NoSuid},
	"nodev":       {set: NoDev},
	"dev":         {clear: NoDev},
	"noexec":      {set: NoExec},
	"exec":        {clear: NoExec},
	"nodiratime":  {set: NoDirAtime},
	"diratime":    {clear: NoDirAtime},
	"noatime":     {set: NoAtime, clear: anyAtime},
	"relatime":    {set: RelAtime, clear: anyAtime},
	"strictatime": {set: StrictAtime, clear: anyAtime},
}

// ParseMountFlags reads mountOptions as mount(8) does: an entry may hold commas, and the later of two opposites wins.
func ParseMountFlags(options []string) (MountFlags, error) {
	var flags MountFlags
	for name := range strings.FieldsSeq(strings.ReplaceAll(strings.Join(options, ","), ",", " ")) {
		option, known := mountOptions[name]
		if !known {
			return 0, ErrInvalid.Errorf("mount option %q is not supported: the valid mountOptions are %s",
				name, strings.Join(slices.Sorted(maps.Keys(mountOptions)), ", "))
		}
		flags = flags&^option.clear | option.set
	}
	return flags, nil
}
