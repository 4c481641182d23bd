package v1alpha1

import "github.com/localpath-csi/localpath-csi/pkg/volume"

const prefix = volume.DriverName + "/"

// Where the manifest puts the driver.
const (
	Namespace          = "localpath-system"
	BackupSecret       = "localpath-backup"
	NodePluginSelector = "app.kubernetes.io/name=localpath-csi,app.kubernetes.io/component=node"
)

// InProgressFinalizer is on a move or a replacement for as long as it alone says how to finish.
const InProgressFinalizer = prefix + "in-progress"

// v0.1.0 kept each operation in a ConfigMap with one of these labels. The controller imports those.
const (
	MoveConfigMapLabel        = prefix + "move"
	ReplacementConfigMapLabel = prefix + "rebind"
	// ImportedAnnotation is on the resource that is made from such a ConfigMap, and then on the ConfigMap too.
	// Its value is the ConfigMap's UID.
	ImportedAnnotation = prefix + "imported"
)

// Annotations of PVs.
const (
	// MovedFromAnnotation lists the volumes whose place this PV's volume has taken.
	MovedFromAnnotation = prefix + "moved-from"
	// FailedOverFromAnnotation lists those of them that may still be in service on a node that was lost.
	FailedOverFromAnnotation = prefix + "failed-over-from"
	// StandbyAnnotation is an Assignment.
	StandbyAnnotation = prefix + "standby-at"
	// ReplacesAnnotation is the UID of the PV that this one took the place of.
	ReplacesAnnotation = prefix + "replaces"
	// RetainedForAnnotation names the replacement that has set the policy Retain, and so tells that from a user's.
	RetainedForAnnotation = prefix + "retained-for"
	// AdoptedFromAnnotation keeps what an undo needs. An adopted class has it too.
	AdoptedFromAnnotation = prefix + "adopted-from"
)

// ForgottenAnnotation, on a Node, is the time at which `forget` last took its PVs.
const ForgottenAnnotation = prefix + "forgotten"

// SelectedForAnnotation, on a claim, is the UID of the pod whose nodeName was selected for it.
const SelectedForAnnotation = prefix + "selected-for"

// TemplateLabel marks the CSIStorageCapacities of nodes that do not exist yet.
const TemplateLabel = prefix + "template"

// Annotations of claims and pods that only make Kubernetes look at them now, and not at its next sync.
const (
	ReboundToAnnotation   = prefix + "rebound-to"
	GrowingAnnotation     = prefix + "growing"
	ClaimsBoundAnnotation = prefix + "claims-bound"
)
