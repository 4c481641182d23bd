package inventory

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"slices"
	"strings"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// The values of Orphan.Kind.
const (
	OrphanRecord    = "record"    // a volume with no PV
	OrphanDirectory = "directory" // or a file, with no record
	OrphanSnapshot  = "snapshot"  // with no VolumeSnapshotContent
)

// Orphan is data on a disk that nothing in the cluster names. A directory has no field after Path.
type Orphan struct {
	Name   string       `json:"name"` // NODE:PATH, or the path on a share, by which it is removed
	Kind   string       `json:"kind"`
	Node   string       `json:"node"`
	Path   string       `json:"path"`
	ID     volume.ID    `json:"id,omitempty"`
	Volume string       `json:"volume,omitempty"`
	Claim  volume.Claim `json:"claim,omitzero"`
	Used   *int64       `json:"usedBytes,omitempty"`
	Moving volume.State `json:"moving,omitempty"` // in which a move left it, or standby

	via string // a node that serves its share
}

func fromRecord(kind string, v Record) Orphan {
	return Orphan{
		Name: v.Location(), Kind: kind, Node: v.Node, Path: v.Path, ID: v.ID, Volume: v.Name,
		Claim: v.Claim, Used: used(v.Volume), Moving: v.Moving, via: v.Via,
	}
}

// listData lists all that lies on the disks, orphan or not.
func (c Cluster) listData(ctx context.Context) (List[Orphan], error) {
	list, shared, err := collect(ctx, c, "volumes", c.seesShares(),
		func(items []Orphan, node string, found nodeapi.Inventory) []Orphan {
			for _, v := range slices.Concat(found.Volumes, found.Arriving, standbysIn(found)) {
				items = append(items, fromRecord(OrphanRecord, Record{Node: node, Volume: v}))
			}
			for _, v := range found.Snapshots {
				items = append(items, fromRecord(OrphanSnapshot, Record{Node: node, Volume: v}))
			}
			for _, stray := range found.Strays {
				items = append(items, Orphan{Name: node + ":" + stray, Kind: OrphanDirectory, Node: node, Path: stray})
			}
			return items
		})
	for _, v := range shared.Volumes() {
		list.Items = append(list.Items, fromRecord(OrphanRecord, v))
	}
	for _, v := range shared.Snapshots() {
		list.Items = append(list.Items, fromRecord(OrphanSnapshot, v))
	}
	slices.SortFunc(list.Items, func(a, b Orphan) int { return cmp.Compare(a.Name, b.Name) })
	return list, err
}

// Orphans lists the orphans of all namespaces.
func (c Cluster) Orphans(ctx context.Context) (List[Orphan], error) {
	list, err := c.listData(ctx) // first, so that the owner of whatever a node reports is in what is read next
	if err != nil {
		return list, err
	}
	owners, err := c.readOwners(ctx, list.Items...)
	if err != nil {
		return list, err
	}
	list.Items = slices.DeleteFunc(list.Items, func(o Orphan) bool { return owners.of(o) != "" })
	return list, nil
}

// FindOrphan finds the orphan of a name, or says why that is none.
func (c Cluster) FindOrphan(ctx context.Context, name string) (Orphan, error) {
	node, where, _ := strings.Cut(name, ":")
	if path.IsAbs(name) {
		node, where = "", name
	} else if node == "" || !path.IsAbs(where) {
		return Orphan{}, fmt.Errorf("%q is not the name of an orphan: use NODE:PATH, "+
			"as `kubectl localpath volumes --orphans` prints it", name)
	}
	c.Node = node
	list, err := c.listData(ctx)
	if err != nil {
		return Orphan{}, err
	}
	if len(list.Unreachable) > 0 && node != "" {
		return Orphan{}, fmt.Errorf("node %s is unreachable: %s", node, list.Unreachable[0].Reason)
	}
	i := slices.IndexFunc(list.Items, func(o Orphan) bool {
		return o.Node == node && o.Path == strings.TrimSuffix(where, "/")
	})
	if i < 0 {
		return Orphan{}, fmt.Errorf("there is no orphan %q: use NODE:PATH, or the path on a share, "+
			"as `kubectl localpath volumes --orphans` prints it", name)
	}
	return list.Items[i], c.checkUnowned(ctx, list.Items[i])
}

// CheckUnowned refuses a record that anything in the cluster names.
func (c Cluster) CheckUnowned(ctx context.Context, r Record) error {
	return c.checkUnowned(ctx, fromRecord(OrphanRecord, r))
}

func (c Cluster) checkUnowned(ctx context.Context, o Orphan) error {
	owners, err := c.readOwners(ctx, o)
	if err != nil {
		return err
	}
	if owner := owners.of(o); owner != "" {
		return fmt.Errorf("%s is not an orphan: %s", o.Name, owner)
	}
	return nil
}

// RemoveOrphan erases an orphan. It looks for an owner once more, since a user may have taken long to confirm.
func (c Cluster) RemoveOrphan(ctx context.Context, o Orphan) error {
	if err := c.checkUnowned(ctx, o); err != nil {
		return err
	}
	if o.Kind != OrphanDirectory {
		return c.Nodes.Run(ctx, cmp.Or(o.Node, o.via), nil, nil, "delete", string(o.ID))
	}
	return c.Nodes.Run(ctx, o.Node, nil, nil, "remove-stray", o.Path)
}

// owners is all in the cluster that can own data on a disk. In doubt, data counts as owned.
type owners struct {
	pvs          []corev1.PersistentVolume
	byID         map[volume.ID]string // the names of our PVs
	claims       []corev1.PersistentVolumeClaim
	moves        []movestore.Summary
	replacements map[string]*pvswap.Replacement
	copies       []UnfinishedCopy
	nodes        []corev1.Node
	contents     []snapshotv1.VolumeSnapshotContent
}

// readOwners reads the PVs both first and last. Data passes from a claim or an operation to a PV and back,
// and so cannot slip between the lists.
func (c Cluster) readOwners(ctx context.Context, of ...Orphan) (_ *owners, err error) {
	core, o := c.Kube.CoreV1(), &owners{byID: map[volume.ID]string{}}
	o.pvs = listNext[corev1.PersistentVolume](ctx, &err, core.PersistentVolumes().List)
	o.claims = listNext[corev1.PersistentVolumeClaim](ctx, &err, core.PersistentVolumeClaims(metav1.NamespaceAll).List)
	if err == nil {
		o.moves, err = c.Moves().List(ctx)
	}
	if err == nil {
		o.replacements, err = c.Replacements().Active(ctx)
	}
	if err == nil {
		o.copies, err = c.UnfinishedCopies(ctx)
	}
	o.nodes = listNext[corev1.Node](ctx, &err, core.Nodes().List)
	o.pvs = append(o.pvs, listNext[corev1.PersistentVolume](ctx, &err, core.PersistentVolumes().List)...)
	if err == nil && slices.ContainsFunc(of, func(data Orphan) bool { return data.Kind == OrphanSnapshot }) {
		o.contents, err = c.Contents(ctx)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot tell which data is in use: %w", err)
	}
	for _, pv := range o.pvs {
		if id := pvinfo.ID(&pv); id != "" {
			o.byID[id] = pv.Name
		}
	}
	return o, nil
}

// of says what owns the data, or nothing for an orphan.
func (o *owners) of(data Orphan) string {
	if name := o.byID[data.ID]; name != "" {
		return "it is the volume of PV " + name
	}
	for i := range o.contents {
		// Until the snapshot is taken, only the UID in its name leads to it.
		content := &o.contents[i]
		if data.Kind == OrphanSnapshot &&
			(ContentID(content) == data.ID ||
				strings.HasSuffix(data.Volume, "-"+string(content.Spec.VolumeSnapshotRef.UID))) {
			return "it is the snapshot of VolumeSnapshotContent " + content.Name
		}
	}
	for i := range o.pvs {
		pv := &o.pvs[i]
		if data.isStandbyOf(pv) {
			return "it is the standby of PV " + pv.Name
		}
		if data.ID.Shared() && MayExport(pv, data.Volume, data.Path) {
			return fmt.Sprintf("PV %s names %s:%s", pv.Name, pv.Spec.NFS.Server, pv.Spec.NFS.Path)
		}
		where := pvinfo.Path(pv)
		// The name finds a directory that a foreign PV reaches through a link.
		if where != "" && (pvinfo.Overlap(where, data.Path) || pvinfo.ID(pv) == "" && data.namedFor(pv.Name)) &&
			o.mayBeOn(pv, data.Node) {
			return fmt.Sprintf("PV %s names %s", pv.Name, where)
		}
	}
	for i := range o.claims {
		if why := claimed(&o.claims[i], data); why != "" {
			return fmt.Sprintf("claim %s/%s %s", o.claims[i].Namespace, o.claims[i].Name, why)
		}
	}
	return o.operationOf(data)
}

func (o *owners) operationOf(data Orphan) string {
	for _, m := range o.moves {
		if m.Includes(data.ID) {
			return "it is in " + m.Name + ": see `kubectl localpath move --list`"
		}
	}
	for _, u := range o.copies {
		if u.HasVolume(data.ID) {
			return u.Clause()
		}
	}
	for name, r := range o.replacements {
		hasData := func(pv *corev1.PersistentVolume) bool {
			return pv != nil && pvinfo.Overlap(pvinfo.Path(pv), data.Path)
		}
		if name == data.Volume || data.namedFor(name) || hasData(r.Spec.Old) || hasData(r.Spec.New) {
			return "VolumeReplacement " + name + " names it, as for an adoption that is under way"
		}
	}
	return ""
}

func claimed(claim *corev1.PersistentVolumeClaim, data Orphan) string {
	if pv := claim.Spec.VolumeName; pv != "" {
		// A bound claim is left to its PV, which tells its data from what a first attempt left on another node.
		if claim.Status.Phase != corev1.ClaimBound && data.namedFor(pv) {
			return "waits for its PV " + pv
		}
		return ""
	}
	// Under a pathPattern, another provisioner's new directory shows only these names.
	patterned := data.Kind == OrphanDirectory && claim.Annotations[pvinfo.SelectedNode] == data.Node &&
		claim.Annotations["volume.kubernetes.io/storage-provisioner"] != volume.DriverName &&
		(strings.Contains(path.Base(data.Path), claim.Namespace) || strings.Contains(path.Base(data.Path), claim.Name))
	if patterned || data.namedFor(claims.VolumeName(claim)) {
		return "is still being provisioned"
	}
	return ""
}

// MayExport reports whether an nfs PV may lead to a shared volume's directory. The server's path is not the nodes', so
// this goes by names.
func MayExport(pv *corev1.PersistentVolume, name, directory string) bool {
	return pv.Spec.NFS != nil && (pv.Name == name || path.Base(pv.Spec.NFS.Path) == path.Base(directory))
}

// namedFor reports whether the data bears a PV's name, in its record or as both provisioners name directories.
func (o Orphan) namedFor(pv string) bool {
	base := path.Base(o.Path)
	return o.Volume == pv || base == pv || strings.HasPrefix(base, pv+"_")
}

// isStandbyOf also holds if the assignment is of an earlier volume, since the next one may build on that copy.
func (o Orphan) isStandbyOf(pv *corev1.PersistentVolume) bool {
	if o.Moving != volume.Standby {
		return false
	}
	a, _ := pvinfo.Assignment(pv)
	return a.Node == o.Node && (o.Volume == pv.Name || a.Volume.Valid() && o.ID.Valid() && a.Volume.Key() == o.ID.Key())
}

// mayBeOn is false only for a PV that is known to be on other nodes.
func (o *owners) mayBeOn(pv *corev1.PersistentVolume, name string) bool {
	if pvinfo.Names(pv, name) {
		return true
	}
	node := FindNode(o.nodes, name)
	if node == nil || pvinfo.Allows(pv, node) {
		return true
	}
	// If it allows no node, its own may have been renamed.
	return !slices.ContainsFunc(o.nodes, func(other corev1.Node) bool { return pvinfo.Allows(pv, &other) })
}
