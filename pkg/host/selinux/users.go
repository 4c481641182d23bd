package selinux

import (
	"path"
	"slices"
)

// Users are the mounts of one volume. There is at least one.
type Users []Mount

// MayConflict is false for one pod that writes, which the runtime serves well.
func (u Users) MayConflict() bool {
	return len(u) > 1 || slices.ContainsFunc(u, func(m Mount) bool { return m.ReadOnly })
}

// Labels gives the label of the volume's top, and those of its subPaths. The runtime's relabel begins with one.
func (u Users) Labels() []Label {
	labels := []Label{labelOf(u[0].Target)}
	for _, m := range u {
		for _, subPath := range m.subPaths() {
			labels = append(labels, labelOf(subPath))
		}
	}
	return labels
}

// Verdict is how a volume's labels suit its pods.
type Verdict struct {
	// Shared is the label that would suit them all. It is empty until the runtime has labelled one of them.
	Shared Label
	// Denied says that some pod is shut out now.
	Denied bool
	// Conflict says that the pods' labels differ, so each container that starts will shut the others out.
	Conflict bool
}

// Check takes what Labels gave.
func (u Users) Check(labels []Label) (verdict Verdict) {
	var first Label
	for _, m := range u {
		for _, pod := range podLabels(m.podDir) {
			if first == "" {
				first, verdict.Shared = pod, pod.shared()
			}
			// A label that is not private is waiting for the runtime, if the pod writes.
			taken := slices.ContainsFunc(labels, func(l Label) bool { return l.private() && l != pod })
			unreadable := m.ReadOnly && !slices.Contains([]Label{"", pod, pod.shared()}, labels[0])
			verdict.Denied = verdict.Denied || taken || unreadable
			verdict.Conflict = verdict.Conflict || pod != first
		}
	}
	verdict.Conflict = verdict.Conflict && len(u) > 1 &&
		slices.ContainsFunc(u, func(m Mount) bool { return !m.ReadOnly })
	return verdict
}

// LabelForReader gives the label for a volume that a pod is about to read, from the levels in the pods' specs, by UID.
// It stays private if they all set the same. It is empty if the runtime labels no pod of this node.
func (u Users) LabelForReader(levels map[string]string) Label {
	// Only the runtime knows the type for containers' files, so that is taken from any pod.
	for _, podDir := range entries(path.Dir(u[0].podDir)) {
		labels := podLabels(podDir)
		if len(labels) == 0 {
			continue
		}
		label := labels[0].at(levels[u[0].Pod()])
		if slices.ContainsFunc(u, func(m Mount) bool { return label.at(levels[m.Pod()]) != label }) {
			return label.shared()
		}
		return label
	}
	return ""
}
