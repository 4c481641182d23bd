// Package adopt turns the volumes and classes of local-path-provisioner and nfs-subdir-external-provisioner into the
// driver's, and back. It runs on the user's machine: Plan only reads, and Apply can be interrupted anywhere and planned
// again.
package adopt

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/nodeexec"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Migration says what to adopt or hand back, and in which cluster.
type Migration struct {
	Kube  kubernetes.Interface
	API   *kube.Client
	Nodes nodeexec.Runner

	Claims, PVs []string
	All         bool
	Namespace   string // of Claims; it also narrows All, unless it is empty
	Classes     bool
	Undo        bool

	Provisioners []string // in place of the usual names
	ConfigMap    string   // NAMESPACE/NAME, in place of the one that is found
	Bases        []string // besides the paths in that ConfigMap

	shareTimeout time.Duration // in place of the usual one
}

// Status is how far one part of a Plan is.
type Status string

// Refused and Failed come with a reason.
const (
	Planned   Status = "planned"
	Done      Status = "done"
	Unchanged Status = "unchanged" // it is already as asked
	Refused   Status = "refused"
	Failed    Status = "failed"
)

// Outcome is what will become, or became, of one volume or class.
type Outcome struct {
	Status Status `json:"status"`
	Reason string `json:"reason,omitempty"`
}

// Plan is a migration's work. Apply fills in the outcomes.
type Plan struct {
	// Notices are to be read before anything else.
	Notices     []string  `json:"notices,omitempty"`
	Volumes     []*Volume `json:"volumes"`
	Classes     []*Class  `json:"classes"`
	Config      string    `json:"config,omitempty"` // what happens to the driver's ConfigMap
	Differences []string  `json:"differences,omitempty"`

	config *corev1.ConfigMap // to be written first
	nodes  []corev1.Node
}

// Volume is one PV of a Plan.
type Volume struct {
	Claim  string `json:"claim,omitempty"`
	PV     string `json:"pv,omitempty"`
	Node   string `json:"node,omitempty"`
	Path   string `json:"path,omitempty"`
	Shared bool   `json:"shared,omitempty"` // so it has no Node
	Outcome

	old, handedBack *corev1.PersistentVolume
	adoption        nodeapi.Adoption
	replacement     *pvswap.Replacement // of an earlier run
	disown          volume.ID
	sharing
	via    string // the node that takes the calls about it
	retain bool   // its policy is to become Retain
}

// Name is the claim, or the PV if it has none.
func (v *Volume) Name() string {
	if v.Claim == "" {
		return "pv/" + v.PV
	}
	return v.Claim
}

// Class is one StorageClass of a Plan.
type Class struct {
	Name        string            `json:"name"`
	Provisioner string            `json:"provisioner,omitempty"` // that it is to have
	Default     bool              `json:"default,omitempty"`
	Parameters  map[string]string `json:"parameters,omitempty"`
	Outcome

	old, wanted *storagev1.StorageClass // old is nil if an earlier run has deleted it
	sharing
}

// Plan reads the cluster and asks the nodes. It changes nothing.
func (m *Migration) Plan(ctx context.Context) (*Plan, error) {
	s, err := m.readCluster(ctx)
	if err != nil {
		return nil, err
	}
	plan := &Plan{Volumes: []*Volume{}, Classes: []*Class{}, nodes: s.Nodes}
	if m.Classes {
		if err := m.planClasses(ctx, s, plan); err != nil {
			return nil, err
		}
	}
	if err := m.planVolumes(ctx, s, plan); err != nil {
		return nil, err
	}
	if shares := s.addShares(plan.Volumes); shares != nil {
		plan.Config = strings.TrimSpace(fmt.Sprintf("%s Add the sharedFileSystemPath %s to %s, for no class.",
			plan.Config, strings.Join(shares, " and "), ourConfig))
	}
	if plan.Config != "" && !m.Undo {
		if plan.config, err = s.config.encode(); err != nil {
			return nil, err
		}
	}
	return plan, ctx.Err()
}

// Apply carries out what is Planned, and calls finished, never twice at once, as each part ends.
// A part that fails does not stop the others.
func (m *Migration) Apply(ctx context.Context, plan *Plan, finished func(name string, outcome Outcome)) error {
	if err := m.writeConfig(ctx, plan.config); err != nil {
		return err
	}
	m.awaitShares(ctx, plan, finished)
	m.applyVolumes(ctx, plan.Volumes, finished)
	for _, class := range plan.Classes {
		if class.Status == Planned && ctx.Err() == nil {
			class.end(m.replaceClass(ctx, class))
			finished("class "+class.Name, class.Outcome)
		}
	}
	if m.Undo && m.Classes && ctx.Err() == nil {
		return m.withdrawConfig(ctx)
	}
	return ctx.Err()
}

// Count is how many volumes and classes have one of these statuses.
func (p *Plan) Count(statuses ...Status) (count int) {
	for _, v := range p.Volumes {
		if slices.Contains(statuses, v.Status) {
			count++
		}
	}
	for _, class := range p.Classes {
		if slices.Contains(statuses, class.Status) {
			count++
		}
	}
	return count
}

func (p *Plan) addDifference(difference string) {
	if !slices.Contains(p.Differences, difference) {
		p.Differences = append(p.Differences, difference)
	}
}

func (o *Outcome) refuse(reason error) { *o = Outcome{Refused, reason.Error()} }

func (o *Outcome) end(err error) {
	o.Status = Done
	if err != nil {
		*o = Outcome{Failed, err.Error()}
	}
}

// isSource reports whether a provisioner is one to adopt from. The charts work the release's name into its name.
func (m *Migration) isSource(provisioner string) bool {
	if len(m.Provisioners) > 0 {
		return provisioner != volume.DriverName && slices.Contains(m.Provisioners, provisioner)
	}
	return provisioner == "rancher.io/local-path" || isNFSSubdir(provisioner) ||
		strings.HasPrefix(provisioner, "cluster.local/") && strings.Contains(provisioner, "local-path-provisioner")
}

const controllerPods = "app.kubernetes.io/name=localpath-csi,app.kubernetes.io/component=controller"

// clusterState is what a plan is made from.
type clusterState struct {
	inventory.Objects
	replacements   map[string]*pvswap.Replacement // the active ones, by PV
	source         *sourceConfig                  // nil if there is none, and for an undo
	controllerRuns bool
	nfsRoots       map[string]remote // none for an undo

	// These are read when they are first needed.
	config *driverConfig
	shared inventory.Shared
}

func (m *Migration) readCluster(ctx context.Context) (s *clusterState, err error) {
	s = &clusterState{}
	// Replacements come before PVs, so that a PV which is being replaced shows in at least one of them.
	if s.replacements, err = m.replacements().Active(ctx); err != nil {
		return nil, err
	}
	if s.Objects, err = inventory.ReadObjects(ctx, m.Kube); err != nil {
		return nil, err
	}
	controllers, err := m.Kube.CoreV1().Pods(v1alpha1.Namespace).List(ctx,
		metav1.ListOptions{LabelSelector: controllerPods, FieldSelector: "status.phase=Running"})
	if err != nil {
		return nil, err
	}
	s.controllerRuns = len(controllers.Items) > 0
	if m.Undo {
		return s, nil
	}
	if s.source, err = m.findSourceConfig(ctx); err == nil {
		s.nfsRoots, err = m.findNFSRoots(ctx)
	}
	return s, err
}

// usersOf lists the pods of the claim of a PV, and none of a later claim of the same name.
func (s *clusterState) usersOf(pv *corev1.PersistentVolume) []*corev1.Pod {
	if claim := s.Claims[pvinfo.Claim(pv)]; claim == nil || claim.Spec.VolumeName != pv.Name {
		return nil
	}
	return s.Users[pvinfo.Claim(pv)]
}
