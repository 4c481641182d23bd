package recovery

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

// copying records an unfinished copy of claim "data".
func (s *site) copying(u inventory.UnfinishedCopy) {
	u.Claims[0].Claim = volume.Claim{Namespace: "shop", Name: "data"}
	text, err := json.Marshal(u)
	testenv.Must(s.t, err)
	s.objects = append(s.objects, &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: v1alpha1.Namespace, Name: "copy-1", Labels: map[string]string{v1alpha1.CopyLabel: "copy-1"},
		},
		Data: map[string]string{inventory.CopyKey: string(text)},
	})
}

func TestAVolumeThatACopyHasLeftWithoutItsPVIsNotRecovered(t *testing.T) {
	s, v := newSite(t), newVolume("pv", "data")
	s.put("a", v)
	s.claim("data", "pv", corev1.ClaimLost)
	s.copying(inventory.UnfinishedCopy{
		Action: inventory.GoBackAction, Committed: true,
		Claims: []inventory.CopiedClaim{{Old: *newSite(t).released(v, "a")}},
	})
	for _, names := range [][]string{nil, {"data"}} {
		if got := s.plan(names...); !strings.Contains(got, " skip ") ||
			!strings.Contains(got, "[kubectl localpath adopt --copy data --undo --discard-writes -n shop]") {
			t.Errorf("for %q the plan is %s", names, got)
		}
	}
}

func TestForgetWaitsForACopyToEnd(t *testing.T) {
	s, v := newSite(t), newVolume("pv", "shop.data")
	s.bound(v, "gone")
	s.copying(inventory.UnfinishedCopy{Action: inventory.CopyAction, Claims: []inventory.CopiedClaim{{Target: "pv"}}})
	c, _ := s.cluster()
	if _, err := forgetting(t, c, "gone"); !strings.Contains(fmt.Sprint(err), "adopt --copy data --undo -n shop") {
		t.Errorf("got %v", err)
	}
}
