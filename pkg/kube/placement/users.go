package placement

import (
	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// User is a pod that has claims, or one that a workload at rest would make.
type User struct {
	Name   string      // as in "pod db-0"
	Now    *corev1.Pod // nil for a workload at rest
	Next   *corev1.Pod // as the scheduler would get it once Now has ended
	Claims []volume.Claim

	consumer *consumer
}

// Users lists them, whatever the drivers of their claims are.
func (v *Survey) Users() (users []User) {
	for _, u := range v.s.consumers {
		users = append(users, User{u.name, u.now, u.next, u.claims, u})
	}
	return users
}
