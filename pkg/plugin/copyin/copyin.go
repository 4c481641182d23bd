// Package copyin is `adopt --copy`: it gives a claim of any driver a volume of ours with the same files, and back.
//
// The claim is never deleted, so its PV is replaced under the same name. The plugin does that with the user's rights,
// since the controller may not touch other drivers' PVs. A ConfigMap, the journal, records each Step:
//
//  1. The claim's PV is held: set to Retain, and marked.
//  2. A second PV names the old volume. Through it and a new claim, a pod in the driver's namespace, the copier, mounts
//     both volumes and copies while the app runs.
//  3. The fence: the claim's PV is reserved for another claim. That leaves the app's Lost, so no new pod can mount it,
//     and leaves the old driver the PV that it needs to detach.
//  4. The app's pods are evicted. Once their nodes show no trace of them, the copier does its last pass and ends.
//  5. Once the old volume is detached, the journal takes the new PVs. That is the commit.
//  6. The PVs are replaced. The second PV stays, Released and under Retain: it is "kept".
//
// Before the commit, a failure or an interrupt lifts the fence. After it the only way is forward. An undo is the same
// steps towards the kept volume. It copies only behind the fence, since two PVs must not name one volume of ours.
package copyin

import (
	"context"
	"io"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/nodeexec"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Nodes reaches the driver's pods and a copier.
type Nodes interface {
	nodeexec.Driver
	Attach(ctx context.Context, pod *corev1.Pod, stdin io.Reader, stdout io.Writer) error
}

// Request is one command.
type Request struct {
	Kube  kubernetes.Interface
	API   *kube.Client
	Nodes Nodes

	Claims      []volume.Claim
	Class, Node string // empty leaves the choice to the plan
	Size        int64  // the least that a new volume gets
	Undo        bool
	// DiscardWrites makes an undo go back to the old volume as it was left.
	DiscardWrites bool
}

// Action is what a Step does.
type Action string

// Cancel gives up a copy that is not committed.
const (
	Copy     Action = inventory.CopyAction
	CopyBack Action = inventory.CopyBackAction
	GoBack   Action = inventory.GoBackAction // without the writes since the switch
	Cancel   Action = "cancel"
	Release  Action = "release"
)

// State is how far a Step is.
type State string

// A plan has the first three.
const (
	Planned   State = "planned"
	Refused   State = "refused"
	Unchanged State = "unchanged"
	Done      State = "done"
	Failed    State = "failed"
)

// Step is claims that pods tie together, and that change their volumes at one time. Its JSON is the plugin's output:
// add fields, never change them.
type Step struct {
	Action  Action   `json:"action"`
	State   State    `json:"state"`
	Reason  string   `json:"reason,omitempty"`
	Volumes []Volume `json:"volumes"`
	Node    string   `json:"node,omitempty"`
	Class   string   `json:"storageClass,omitempty"`
	Pods    []string `json:"pods,omitempty"` // that it stops
	// Live says that the pods run during most of the copy.
	Live bool `json:"live,omitempty"`
	// Resumes says that an earlier command began it.
	Resumes         bool    `json:"resumes,omitempty"`
	DowntimeSeconds float64 `json:"downtimeSeconds,omitempty"`

	record record
}

// Volume is one claim of a Step.
type Volume struct {
	Claim  volume.Claim `json:"claim"`
	Driver string       `json:"driver,omitempty"` // of the volume that it leaves, or has left
	Kept   string       `json:"keptVolume,omitempty"`
	// Erases says that a release has the driver erase the volume. Otherwise only its PV goes.
	Erases bool `json:"erases,omitempty"`
	// Retains says that the PV gets the policy Retain, since only its old class keeps a deleted claim's data.
	Retains bool `json:"retains,omitempty"`
}

// Progress says what a Step does now. Total is 0 unless that is copying.
type Progress struct {
	Doing       string
	Read, Total int64
}

const (
	pollInterval = 100 * time.Millisecond
	// apiPatience is for what Kubernetes does by itself, and driverPatience for what takes a driver or an app.
	apiPatience    = time.Minute
	driverPatience = 5 * time.Minute
	// takenPatience lets the volume of an earlier try leave the path that the new one needs.
	takenPatience = 30 * time.Second
	// A command writes its journal this often. Another takes it over after three times that with no write.
	heartbeat   = 3 * time.Second
	nodeTimeout = 10 * time.Second
)
