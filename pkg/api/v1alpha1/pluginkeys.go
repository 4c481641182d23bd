package v1alpha1

// Annotations that the kubectl plugin puts on PVs.
const (
	// PendingPolicyAnnotation is on a PV while it is being bound, and holds the reclaim policy that it gets at the end.
	PendingPolicyAnnotation = prefix + "pending-reclaim-policy"
	// RestoredAnnotation and RecoveredAnnotation let `trash restore` and `recover` finish a PV that they made.
	RestoredAnnotation  = prefix + "restored"
	RecoveredAnnotation = prefix + "recovered"
	// RecoveredFromAnnotation names a PV's old node, so that a second `recover` finds the pods that are stuck there.
	RecoveredFromAnnotation = prefix + "recovered-from"
)

// Keys that `adopt` puts on ConfigMaps.
const (
	// SavedClassLabel marks one that holds a class while that is deleted and made again with another provisioner.
	SavedClassLabel = prefix + "saved-class"
	// AdoptedClassesAnnotation lists the entries that were added to the driver's ConfigMap.
	AdoptedClassesAnnotation = prefix + "adopted-classes"
	// MadeFromAnnotation holds the file with which the driver's ConfigMap began, if `adopt` made that.
	MadeFromAnnotation = prefix + "made-from"
)

// Keys of `adopt --copy`.
const (
	// CopyLabel marks the ConfigMap that records a copy, and the claims and the pod that it makes. Its value is the
	// ConfigMap's name.
	CopyLabel = prefix + "copy"
	// StandsForAnnotation, on the claim that a copy makes for a new volume, is the NAMESPACE/NAME of the claim that
	// will get it. It counts only in the driver's namespace.
	StandsForAnnotation = prefix + "stands-for"
	// CopyingAnnotation names the copy that has set a PV to Retain, or has made it.
	CopyingAnnotation = prefix + "copying"
	// KeptForLabel is on the PV of a volume that a claim has left. Its value is the claim's UID.
	KeptForLabel = prefix + "kept-for"
	// OverwrittenAnnotation is on such a PV once an undo has begun to write to its volume.
	OverwrittenAnnotation = prefix + "overwritten"
	// CopiedOnAnnotation is on such a PV of another driver. It names the node on which its volume was read.
	CopiedOnAnnotation = prefix + "copied-on"
)
