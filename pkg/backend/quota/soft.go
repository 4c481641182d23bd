package quota

import (
	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
)

// SoftProject is shared by the soft volumes of a filesystem, so that one limit keeps them all from its quota volumes'
// room.
const SoftProject = firstProject - 1

// JoinSoft puts a new, empty soft volume in SoftProject. Its disk must have project quotas.
func JoinSoft(data backend.Data) error {
	// The journal keeps changes in order, so the sync that puts the volume in place covers this one.
	return data.WithDir(func(root *linux.Dir) error { return root.SetProject(SoftProject) })
}

// Debts gives, by project, how much more each quota volume on a filesystem may write, whichever node made it.
func Debts(disk *linux.Dir) (map[uint32]int64, error) {
	debts := map[uint32]int64{}
	err := disk.EachQuota(firstProject, func(project uint32, q linux.Quota) {
		// Other programs' limits promise no room. Ours are known by their ratio, which the rounding to blocks may
		// shift.
		if off := maxInodes(q.MaxBytes) - q.MaxInodes; q.Inodes > 0 && q.MaxBytes > 0 && off >= 0 &&
			off <= maxRounding {
			debts[project] = max(q.MaxBytes-q.Bytes, 0)
		}
	})
	return debts, err
}

// maxRounding is the largest block of any filesystem, in inodes of a limit.
const maxRounding = 64 << 10 / bytesPerInode
