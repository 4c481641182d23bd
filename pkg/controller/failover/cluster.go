package failover

import (
	"cmp"
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/meta"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/kube/placement"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// cluster is what one pass goes by.
type cluster struct {
	volumes []*subject // by name
	byPV    map[string]*subject
	nodes   map[string]*corev1.Node
	drivers map[string]*v1alpha1.LocalPathNode
	moves   []*v1alpha1.VolumeMove

	// Only in a fresh reading.
	objects placement.Objects
	survey  *placement.Survey
}

// subject is a PV of the driver's, with all that bears on it.
type subject struct {
	pv        *corev1.PersistentVolume
	id        volume.ID
	claim     *corev1.PersistentVolumeClaim // nil unless it is bound to one that outlasts its pod
	ephemeral bool
	node      string
	host      *corev1.Node // nil if that is not in the cluster
	policy    volume.Protection
	unsure    bool // of the policy, since the class is missing or a setting is wrong

	standby v1alpha1.Assignment
	current bool
	move    *v1alpha1.VolumeMove // that has not ended
}

// cached gives nil until every cache is filled.
func (c *Controller) cached() *cluster {
	synced := true
	now := c.withReports(&synced)
	var nodes []corev1.Node
	for _, node := range c.nodes.list(&synced) {
		nodes = append(nodes, *node)
	}
	if now.fill(nodes, c.volumes.list(&synced), c.claims.list(&synced), c.classes.list(&synced)); !synced {
		return nil
	}
	return now
}

// read gives the cluster as the API server has it now. The nodes' reports are the cache's.
func (c *Controller) read(ctx context.Context) (*cluster, error) {
	objects, err := c.Objects(ctx)
	if err != nil {
		return nil, err
	}
	objects.Pods = withEvicted(objects.Pods)
	now := c.withReports(new(bool))
	now.objects, now.survey = objects, placement.NewSurvey(objects)
	now.fill(objects.Nodes, pointers(objects.PVs), pointers(objects.PVCs), pointers(objects.Classes))
	return now, nil
}

func pointers[T any](items []T) (all []*T) {
	for i := range items {
		all = append(all, &items[i])
	}
	return all
}

func (c *Controller) withReports(synced *bool) *cluster {
	now := &cluster{
		byPV: map[string]*subject{}, nodes: map[string]*corev1.Node{}, drivers: map[string]*v1alpha1.LocalPathNode{},
		moves: c.moves.list(synced),
	}
	slices.SortFunc(now.moves, func(a, b *v1alpha1.VolumeMove) int {
		return cmp.Or(a.Status.Since.Compare(b.Status.Since.Time), cmp.Compare(a.Name, b.Name))
	})
	for _, driver := range c.drivers.list(synced) {
		now.drivers[driver.Name] = driver
	}
	return now
}

func (c *cluster) fill(
	nodes []corev1.Node, pvs []*corev1.PersistentVolume, pvcs []*corev1.PersistentVolumeClaim,
	classes []*storagev1.StorageClass,
) {
	index := pvinfo.NewIndex(nodes)
	for i := range nodes {
		c.nodes[nodes[i].Name] = &nodes[i]
	}
	byName, parameters := map[volume.Claim]*corev1.PersistentVolumeClaim{}, map[string]map[string]string{"": nil}
	for _, claim := range pvcs {
		byName[claims.Key(claim)] = claim
	}
	for _, class := range classes {
		parameters[class.Name] = class.Parameters
	}
	for _, pv := range pvs {
		v := &subject{pv: pv, id: pvinfo.ID(pv)}
		if v.host, v.node = index.Node(pv); !v.id.Valid() || v.node == "" {
			continue
		}
		v.standby, v.current = pvinfo.Assignment(pv)
		v.bind(byName[pvinfo.Claim(pv)], parameters)
		c.volumes, c.byPV[pv.Name] = append(c.volumes, v), v
	}
	slices.SortFunc(c.volumes, func(a, b *subject) int { return cmp.Compare(a.pv.Name, b.pv.Name) })
	for _, m := range c.moves {
		for _, moved := range m.Status.Volumes {
			if v := c.byPV[moved.PV]; v != nil && m.Status.Phase != v1alpha1.MoveEnded {
				v.move = m
			}
		}
	}
}

func (v *subject) bind(claim *corev1.PersistentVolumeClaim, parameters map[string]map[string]string) {
	if claim == nil || claim.UID != v.pv.Spec.ClaimRef.UID || claim.Spec.VolumeName != v.pv.Name {
		return
	}
	if v.ephemeral = claims.IsEphemeral(claim); !v.ephemeral {
		ofClass, found := parameters[v.pv.Spec.StorageClassName]
		v.claim, v.policy = claim, volume.ProtectionOf(ofClass, claim.Annotations)
		v.unsure = !found || v.policy.Problem != nil
	}
}

// inUse reports whether a volume has a claim that is to stay.
func (v *subject) inUse() bool {
	return v.claim != nil && v.claim.DeletionTimestamp == nil && v.pv.DeletionTimestamp == nil
}

func (v *subject) assigned() bool { return v.current && v.standby.Node != "" }

func (c *cluster) status(node string) (status v1alpha1.LocalPathNodeStatus) {
	if driver := c.drivers[node]; driver != nil {
		status = driver.Status
	}
	return status
}

// report is what the standby's node says under the current assignment.
func (c *cluster) report(v *subject) (_ v1alpha1.StandbyReport, found bool) {
	report, found := c.status(v.standby.Node).Standbys[v.pv.Name]
	if !v.assigned() || !found || report.Source != v.id || report.Token != v.standby.Token {
		return v1alpha1.StandbyReport{}, false
	}
	return report, true
}

// gone reports whether a node is known not to run.
func (c *cluster) gone(node string) bool {
	return schedule.Gone(c.nodes[node])
}

// whole reports whether a volume has a standby that could serve, once its node is ready.
func (c *cluster) whole(v *subject) bool {
	report, _ := c.report(v)
	return report.Whole && !c.gone(v.standby.Node)
}

func (c *cluster) hasDisk(node string, disk volume.DiskID) bool {
	return slices.ContainsFunc(c.status(node).Disks, func(d v1alpha1.DiskStatus) bool {
		return d.ID == disk && d.State != nodeapi.DiskOffline
	})
}

// lacksDisk is false while the node's driver has not spoken, or waits for a person to accept a disk.
func (c *cluster) lacksDisk(node string, disk volume.DiskID) bool {
	status := c.status(node)
	return len(status.Disks) > 0 && !c.hasDisk(node, disk) &&
		(status.KeptData == nil || status.KeptData.Unaccepted == "")
}

// served reports whether a volume's node and disk work, as far as is known.
func (c *cluster) served(v *subject) bool {
	return schedule.InService(v.host) && c.hasDisk(v.node, v.id.Disk())
}

// unfit says why a node takes no new volume, apart from the pods' own rules.
func (c *cluster) unfit(node string) string {
	switch {
	case !schedule.InService(c.nodes[node]):
		return "the node is not ready"
	case !meta.IsStatusConditionTrue(c.status(node).Conditions, v1alpha1.ConditionReady):
		return "its driver is not ready"
	}
	return ""
}

// subjects leaves out a PV that names no node.
func (c *cluster) subjects(pvs []*corev1.PersistentVolume) (all []*subject) {
	for _, pv := range pvs {
		if v := c.byPV[pv.Name]; v != nil {
			all = append(all, v)
		}
	}
	return all
}

func volumesOf(group []*subject) (pvs []*corev1.PersistentVolume) {
	for _, v := range group {
		pvs = append(pvs, v.pv)
	}
	return pvs
}

// first orders what holds before what does not.
func first(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return -1
	}
	return 1
}
