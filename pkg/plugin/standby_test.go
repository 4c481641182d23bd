package plugin

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
)

func (m *mirrored) explained(arg string) error {
	report, err := m.explain(m.t.Context(), arg)
	if err == nil {
		m.sayReport(report)
	}
	return err
}

func pending(m *mirrored) {
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "db"}}
	pod.Status.Phase, pod.Spec.Volumes = corev1.PodPending, []corev1.Volume{{VolumeSource: corev1.VolumeSource{
		PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: "data"},
	}}}
	m.others = append(m.others, pod)
}

func TestVolumesShowsTheStandby(t *testing.T) {
	for want, changes := range map[string]changes{
		"b,12s ":                  {healthy},
		"b,95s,late":              {},
		"b,unprotected":           {torn},
		"b,70s,failing":           {serving(nodeapi.Standby{Instant: instant, AgeSeconds: 70, Problem: "no route"})},
		"is unprotected: no room": {serving(nodeapi.Standby{Problem: "no room"})},
	} {
		m := newMirrored(t, changes...)
		m.expect(m.listVolumes(t.Context()), "STANDBY", want, success)
	}
	f := newFixture(t)
	f.expect(f.listVolumes(t.Context()), "USAGE   PATH", success)
}

func TestExplainOfStandbysAndLostNodes(t *testing.T) {
	const taint, failover = "kubectl taint node a node.kubernetes.io/out-of-service", "localpath failover data "
	cordoned := func(m *mirrored) {
		m.a.Spec.Unschedulable, m.claim.Annotations["localpath.csi/onDrain"] = true, "stay"
	}
	mistaken := func(m *mirrored) { m.claim.Annotations["localpath.csi/failover"] = "yes" }
	for name, c := range map[string]struct {
		changes changes
		want    []string
	}{
		"not ready": {changes{pending}, []string{"only not ready", "last 42s", "failover=auto", taint}},
		"auto":      {changes{automatic}, []string{"silent for 55s", taint}},
		"expired":   {changes{automatic, expired}, []string{"has not begun", "frozen", failover + "-n"}},
		"manual":    {changes{tainted, manual}, []string{"is manual", failover + "-n"}},
		"unsure":    {changes{manual}, []string{"is manual", "machine is off", failover + "--force"}},
		"too old":   {changes{deleted, tooOld}, []string{"maxDataLoss, 10m0s", failover + "--force"}},
		"heard":     {changes{tainted, heard}, []string{"still hears node a"}},
		"no disk": {
			changes{diskless, manual}, []string{"has no record", "Do not delete", "is manual", failover + "-n"},
		},
		"gone": {changes{deleted, torn}, []string{
			"no whole standby", "--from backup -n", "--from empty -n", "onNodeLoss=restore", "localpath forget a",
		}},
		"restore":     {changes{torn, restoring}, []string{"forget a", "--from backup --force", "is restore", taint}},
		"healthy":     {changes{healthy}, []string{"Nothing is wrong", "standby on b (12s old)"}},
		"unprotected": {changes{serving(nodeapi.Standby{Problem: "no room"})}, []string{"no whole standby", "no room"}},
		"late": {
			changes{serving(nodeapi.Standby{Instant: instant, AgeSeconds: 130, Late: true})},
			[]string{"is behind", "2m10s old, and should be at most 1m0s"},
		},
		"frozen":   {changes{serving(nodeapi.Standby{Instant: instant, Stopped: true})}, []string{"has frozen"}},
		"mistake":  {changes{healthy, mistaken}, []string{"has a mistake", "use manual, fenced or auto"}},
		"cordoned": {changes{serving(nodeapi.Standby{}), cordoned, pending}, []string{"cordoned", "onDrain=move"}},
	} {
		t.Run(name, func(t *testing.T) {
			m := newMirrored(t, c.changes...)
			m.expect(m.explained("data"), append(c.want, success)...)
		})
	}
}
