package recovery

import (
	"regexp"
	"testing"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

func sharedVolume() *nodeapi.Volume {
	v := newVolume("pv", "data")
	v.ID, v.Path, v.Backend = volume.SharedID(volume.NewShareID(), "pv"), "/share/pv", volume.Shared
	return v
}

func TestPlansForSharedVolumes(t *testing.T) {
	own := func(s *site, v *nodeapi.Volume) { s.shared.Volumes = []nodeapi.SharedVolume{{Volume: *v}} }
	left := func(s *site, v *nodeapi.Volume) { s.shared.Left = []nodeapi.Volume{*v} }
	bound := func(s *site, v *nodeapi.Volume) { pv, _ := s.bound(v, ""); pv.Spec.NodeAffinity = nil }
	exported := func(s *site, v *nodeapi.Volume) {
		pv := s.released(v, "")
		pv.Spec.CSI, pv.Spec.NFS = nil, &corev1.NFSVolumeSource{Path: "/srv/pv"}
	}
	type steps = []func(*site, *nodeapi.Volume)
	for name, c := range map[string]struct {
		set          steps
		chosen, want string
	}{
		"one that works":               {steps{own, bound}, "data", ``},
		"one whose share is offline":   {steps{bound}, "", ``},
		"one with no PV":               {steps{own}, "", `/share/pv create .*`},
		"one that was handed back":     {steps{own, exported}, "data", `/share/pv skip .*not the driver's.*`},
		"another cluster's":            {steps{left}, "", `/share/pv skip .*switched off.*recover /share/pv]`},
		"another cluster's, by claim":  {steps{left}, "data", `/share/pv create .*`},
		"another cluster's, by path":   {steps{left}, "/share/pv", `/share/pv create .*`},
		"another cluster's, with a PV": {steps{left, bound}, "", `/share/pv skip .*`},
		"that one, named":              {steps{left, bound}, "data", `/share/pv finish .*`},
	} {
		s, v := newSite(t), sharedVolume()
		for _, set := range c.set {
			set(s, v)
		}
		var names []string
		if c.chosen != "" {
			names = append(names, c.chosen)
		}
		if got := s.plan(names...); !regexp.MustCompile(`^` + c.want + `$`).MatchString(got) {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestAnotherClustersSnapshotComesOnlyWithItsVolumeOrByName(t *testing.T) {
	for name, c := range map[string]struct {
		ownsVolume bool
		chosen     []string
		want       int
	}{
		"nothing named":            {false, nil, 0},
		"its claim named":          {false, []string{"data"}, 1},
		"its path named":           {false, []string{"/share/monday"}, 1},
		"its volume is taken over": {true, nil, 1},
	} {
		s, v, snapshot := newSite(t), sharedVolume(), sharedVolume()
		snapshot.ID, snapshot.Path, snapshot.Source = volume.SharedID(v.ID.Disk(), "monday"), "/share/monday", v.ID
		snapshot.SnapshotBinding = &volume.SnapshotBinding{Namespace: "shop", Name: "monday", Content: "content"}
		if s.shared.LeftSnapshots = []nodeapi.Volume{*snapshot}; c.ownsVolume {
			s.shared.Volumes = []nodeapi.SharedVolume{{Volume: *v}}
		} else {
			s.shared.Left = []nodeapi.Volume{*v}
		}
		cluster, _ := s.cluster()
		p, err := PlanRecovery(t.Context(), cluster, Request{Namespace: "shop", Names: c.chosen})
		if err != nil || len(p.Snapshots) != c.want {
			t.Fatalf("%s: got %+v, %v", name, p, err)
		}
		for _, item := range p.Snapshots {
			if err := p.state.makeSnapshot(t.Context(), item); err != nil || !item.Done || s.taken != snapshot.ID {
				t.Errorf("%s: %+v, %v, and the node has taken %q over", name, item, err, s.taken)
			}
		}
	}
}

func TestForgettingANodeLeavesWhatIsShared(t *testing.T) {
	s, v := newSite(t), sharedVolume()
	s.bound(v, "gone") // even with an affinity
	content := snapshotv1.VolumeSnapshotContent{}
	content.Labels = map[string]string{volume.TopologyKey: "gone"}
	content.Spec.Source.SnapshotHandle = new(string(v.ID))
	c, _ := s.cluster()
	state, err := readCluster(t.Context(), c)
	if err != nil {
		t.Fatal(err)
	}
	if plan, err := state.planForget("gone", []snapshotv1.VolumeSnapshotContent{content}); err != nil || !plan.Empty() {
		t.Errorf("got %+v, %v", plan, err)
	}
}
