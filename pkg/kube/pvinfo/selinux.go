package pvinfo

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
)

// SELinuxLevel is the level that a pod sets for all its containers.
// It is empty if they differ, or are left to the runtime.
func SELinuxLevel(pod *corev1.Pod) string {
	var levels []string
	for _, container := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		level := ""
		if own := container.SecurityContext; own != nil && own.SELinuxOptions != nil {
			level = own.SELinuxOptions.Level
		} else if all := pod.Spec.SecurityContext; all != nil && all.SELinuxOptions != nil {
			level = all.SELinuxOptions.Level
		}
		levels = append(levels, level)
	}
	if levels = slices.Compact(levels); len(levels) != 1 {
		return ""
	}
	return levels[0]
}
