package guard

import (
	"errors"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/disk"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// report is what a node tells the others.
type report = v1alpha1.KeptData

// digest is short, so that one object has room for many thousands.
func digest(claim volume.Claim) string { return volume.Digest(claim.String(), 12) }

func keeps(r *report, claimDigest string) bool {
	for _, digests := range r.Claims {
		if _, found := slices.BinarySearch(digests, claimDigest); found {
			return true
		}
	}
	return false
}

// awaitsClaim reports whether the next claim of a volume's claim's name should have that volume. One at a stable path
// counts also while it is bound, so that all nodes know before its claim is deleted and made again.
func awaitsClaim(v *volume.Volume, hasPV bool) bool {
	switch {
	case v.Claim == volume.Claim{} || v.Binding != nil && v.Binding.Ephemeral:
		return false
	case volume.StablePath(v.Name, v.Path):
		return !hasPV || v.Binding != nil && v.Binding.ReclaimPolicy == string(corev1.PersistentVolumeReclaimRetain)
	default:
		return !hasPV && !v.Binding.IsReleased()
	}
}

// newReport describes the node. A disk that is offline keeps its claims from the last report.
func newReport(e Engine, disks []engine.Disk, hasPV map[volume.ID]bool, last *report) *report {
	r := &report{Claims: map[volume.DiskID][]string{}, Disks: map[volume.DiskID]bool{}}
	unread := e.Unread() // first, so that no share counts as read without its claims
	unused := map[volume.ID]bool{}
	for _, v := range e.NewVolumes() {
		unused[v.ID] = true
	}
	for _, v := range e.List() {
		if !unused[v.ID] && awaitsClaim(v.Volume, hasPV[v.ID]) {
			r.Claims[v.ID.Disk()] = append(r.Claims[v.ID.Disk()], digest(v.Claim))
		}
	}
	for digests := range maps.Values(r.Claims) {
		slices.Sort(digests)
	}
	for _, id := range unread {
		if last.Claims[id] != nil {
			r.Claims[id] = last.Claims[id]
		}
	}
	for _, d := range disks {
		if d.Offline == nil {
			r.Disks[d.ID] = d.Volumes > 0
		} else if r.Claims[d.ID] == nil && last.Claims[d.ID] != nil {
			r.Claims[d.ID] = last.Claims[d.ID]
		}
	}
	return r
}

// addOffline notes the disks whose records cannot be read yet.
func addOffline(r *report, disks []engine.Disk) {
	for _, d := range disks {
		if held, ok := errors.AsType[*disk.HeldError](d.Offline); ok && held.Idle {
			r.Unaccepted = d.Path
		} else if d.Offline != nil && d.ID != "" {
			r.Awaited = append(r.Awaited, d.ID)
		}
	}
}
