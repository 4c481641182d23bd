package recovery

import (
	"fmt"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// withStandby has a volume that lies nowhere yet, and its whole standby on node b.
func withStandby(t *testing.T) (s *site, v, standby *nodeapi.Volume) {
	s, v = newSite(t), newVolume("pv", "data")
	standby = s.put("b", newVolume("pv", "data"))
	standby.Source, standby.Moving, standby.Standby = v.ID, volume.Standby, &nodeapi.Standby{Instant: time.Now()}
	return s, v, standby
}

func (s *site) assigned(v *nodeapi.Volume, node string) {
	pv, _ := s.bound(v, node)
	pv.Annotations = map[string]string{v1alpha1.StandbyAnnotation: fmt.Sprintf(`{"volume": %q, "node": "b"}`, v.ID)}
}

func TestAStandbyIsRecoveredOnlyByNameAndWithItsVolumeGone(t *testing.T) {
	const exact = "b:/disk/pv"
	primary := func(s *site, v, _ *nodeapi.Volume) { s.put("a", v) }
	alone := func(*site, *nodeapi.Volume, *nodeapi.Volume) {}
	for _, c := range []struct {
		set        func(s *site, v, standby *nodeapi.Volume)
		name, want string
	}{
		{primary, "", "a:/disk/pv create []  []\n" + exact + " skip [] It is a standby"},
		{primary, "data", "a:/disk/pv create"},
		{primary, exact, "node a has the volume itself"},
		{alone, "", "[kubectl localpath recover b:/disk/pv kubectl localpath volumes --orphans --remove b:/disk/pv]"},
		{alone, "data", exact + " skip"},
		{alone, exact, exact + " create"},
		{func(s *site, _, _ *nodeapi.Volume) { s.node("c", corev1.ConditionUnknown) }, exact, "may be on node c"},
		{func(_ *site, _, standby *nodeapi.Volume) { standby.Standby = nil }, exact, "never became whole"},
		{func(s *site, v, _ *nodeapi.Volume) { s.assigned(v, "c") }, exact, "localpath failover data -n shop"},
		{func(s *site, v, _ *nodeapi.Volume) { s.bound(v, "c") }, exact, "It was a standby of PV pv"},
	} {
		s, v, standby := withStandby(t)
		c.set(s, v, standby)
		if got := s.plan(strings.Fields(c.name)...); !strings.Contains(got, c.want) ||
			c.name != "" && strings.Count(got, ":/disk/pv skip")+strings.Count(got, ":/disk/pv create") != 1 {
			t.Errorf("recover %s: got %s, want %s", c.name, got, c.want)
		}
	}
}

func TestAnAssignedStandbyIsNeitherRecoveredNorAnOrphan(t *testing.T) {
	s, v, _ := withStandby(t)
	c, _ := s.cluster()
	if list, err := c.Orphans(t.Context()); err != nil || len(list.Items) != 1 ||
		list.Items[0].Moving != volume.Standby {
		t.Errorf("with no PV: %+v, %v", list, err)
	}
	s.assigned(s.put("a", v), "a")
	c, _ = s.cluster()
	if list, err := c.Orphans(t.Context()); err != nil || len(list.Items) != 0 || s.plan() != "" {
		t.Errorf("got %+v, %v and %s", list, err, s.plan())
	}
}

func TestForgetLeavesAClaimThatCanFailOver(t *testing.T) {
	for _, whole := range []bool{true, false} {
		s, v, standby := withStandby(t)
		if s.assigned(v, "c"); !whole {
			standby.Standby = nil
		}
		c, _ := s.cluster()
		if _, err := PlanForget(t.Context(), c, "c"); whole != (err != nil) ||
			whole && !strings.Contains(err.Error(), "kubectl localpath failover data -n shop") {
			t.Errorf("whole is %v: %v", whole, err)
		}
	}
}
