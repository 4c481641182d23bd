package recovery

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"regexp"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/nodeexec"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

func copiedDisk(s *site, v *nodeapi.Volume) { s.bound(s.put("a", v), "gone"); s.put("b", v) }
func twoRecords(s *site, v *nodeapi.Volume) { s.put("a", v); s.put("b", newVolume("older", "data")) }

// from says that a person has accepted a volume's disk as that of a node.
func from(node string, v *nodeapi.Volume) *nodeapi.Volume {
	v.AcceptedFrom = node
	return v
}

func deletedOnPurpose(s *site, v *nodeapi.Volume) {
	s.put("a", v).Binding = &volume.Binding{Released: true}
}

func reinstalled(s *site, v *nodeapi.Volume) {
	v.Path = "/disk/shop/data"
	s.released(s.put("a", v), "a").Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
	s.claim("data", "", corev1.ClaimPending)
}

func bothEnds(s *site, v *nodeapi.Volume) {
	s.put("a", v).Moving = volume.Fenced
	arrived := s.put("b", newVolume("pv", "data"))
	arrived.Moving, arrived.Source = volume.Arrived, v.ID
}

func TestPlans(t *testing.T) {
	for _, c := range []struct {
		name   string
		set    func(s *site, v *nodeapi.Volume) // v is named pv, and was made for claim data
		chosen string
		want   string // a pattern for all of the plan
	}{
		{"a volume that works", func(s *site, v *nodeapi.Volume) { s.bound(s.put("a", v), "a") }, "data", ``},
		{"a Released volume", func(s *site, v *nodeapi.Volume) { s.released(s.put("a", v), "a") }, "", ``},
		{"a node that is merely unreachable", func(s *site, v *nodeapi.Volume) {
			s.node("c", corev1.ConditionUnknown)
			s.bound(v, "c")
		}, "", ``},
		{
			"a node that is gone with its disk", func(s *site, v *nodeapi.Volume) { s.bound(v, "gone") },
			"", `node gone is not in the cluster.*forget gone.*`,
		},
		{"a renamed node", func(s *site, v *nodeapi.Volume) {
			s.bound(s.put("a", from("gone", v)), "gone")
			s.pod("stuck", "data", "gone", corev1.PodRunning)
			s.pod("ended", "data", "gone", corev1.PodSucceeded)
			s.pod("unplaced", "data", "", corev1.PodPending)
			s.pod("other", "other", "gone", corev1.PodRunning)
		}, "", `a:/disk/pv rebind \[shop/stuck\].*`},
		{"a long name", func(s *site, v *nodeapi.Volume) {
			s.bound(s.put("a", from(strings.Repeat("n", 70), v)), strings.Repeat("n", 70))
			s.pod("stuck", "data", strings.Repeat("n", 70), corev1.PodPending)
		}, "", `a:/disk/pv rebind \[shop/stuck\].*`},
		{"the disk of an unreachable node", func(s *site, v *nodeapi.Volume) {
			s.node("c", corev1.ConditionUnknown)
			s.bound(s.put("a", from("c", v)), "c")
		}, "", `\S+ rebind .*`},
		{"what may be a clone of it", func(s *site, v *nodeapi.Volume) {
			s.node("c", corev1.ConditionUnknown)
			s.bound(s.put("a", v), "c")
		}, "", `\S+ skip .*not a copy.*recover --node a\]`},
		{"the disk of a node that says it has lost it", func(s *site, v *nodeapi.Volume) {
			s.bound(s.put("a", from("b", v)), "b")
		}, "", `\S+ rebind .*`},
		{"the same, under a running pod", func(s *site, v *nodeapi.Volume) {
			s.bound(s.put("a", v), "b")
			s.pod("db", "data", "b", corev1.PodRunning)
		}, "data", `\S+ skip \[\] Pod shop/db runs.*`},
		{"a Ready node whose driver is down", func(s *site, v *nodeapi.Volume) {
			delete(s.held, "b")
			s.bound(s.put("a", v), "b")
		}, "data", `\S+ skip .*is Ready and does not answer.*`},
		{"a copy of a disk that works", func(s *site, v *nodeapi.Volume) {
			s.bound(s.put("a", v), "a")
			s.put("b", v)
		}, "b:/disk/pv", `b:\S+ skip .*node a still serves.*`},
		{"a copied disk", copiedDisk, "", `a:\S+ skip .*one of 2.*recover a:/disk/pv\]\nb:\S+ skip .*`},
		{"a name that fits both copies", copiedDisk, "pv", `a:\S+ skip .*\nb:\S+ skip .*`},
		{"a chosen copy", copiedDisk, "b:/disk/pv", `b:\S+ rebind .*`},
		{"both copies chosen", copiedDisk, "a:/disk/pv b:/disk/pv", `error: .*only one of them`},
		{"a growing claim", func(s *site, v *nodeapi.Volume) {
			_, claim := s.bound(s.put("a", from("gone", v)), "gone")
			claim.Spec.Resources.Requests = size(2 << 20)
		}, "", `\S+ rebind .*`},
		{"a claim that is being deleted", func(s *site, v *nodeapi.Volume) {
			_, claim := s.bound(s.put("a", v), "gone")
			claim.DeletionTimestamp = new(metav1.Now())
		}, "", `\S+ skip .*being deleted.*`},
		{"a deleted claim", func(s *site, v *nodeapi.Volume) {
			s.released(s.put("a", from("gone", v)), "gone")
		}, "", `\S+ rebind .*kept under Retain.*`},
		{"pods left by an interruption", func(s *site, v *nodeapi.Volume) {
			pv, _ := s.bound(s.put("a", v), "a")
			pv.Annotations = map[string]string{v1alpha1.RecoveredFromAnnotation: "gone"}
			s.pod("stuck", "data", "gone", corev1.PodRunning)
			s.pod("well", "data", "a", corev1.PodRunning)
		}, "", `\S+ finish \[shop/stuck\].*`},
		{"a move under way", func(s *site, v *nodeapi.Volume) {
			bothEnds(s, v)
			s.moving = append(s.moving, newSite(s.t).released(v, "a"))
		}, "a:/disk/pv", `\S+ skip .*while it is in move-.*`},

		{"a lost cluster", func(s *site, v *nodeapi.Volume) { s.put("a", v) }, "", `a:/disk/pv create .*`},
		{"a claim deleted on purpose", deletedOnPurpose, "", `\S+ skip .*was deleted.*recover a:/disk/pv .*--remove.*`},
		{"the same, by name", deletedOnPurpose, "data", `\S+ create .*`},
		{"its successor", func(s *site, v *nodeapi.Volume) {
			deletedOnPurpose(s, v)
			s.put("b", newVolume("next", "data"))
		}, "data", `b:\S+ create .*`},
		{"a chart that is installed again", reinstalled, "", `a:/disk/shop/data create .*`},
		{"the same, with files on two nodes", func(s *site, v *nodeapi.Volume) {
			reinstalled(s, v)
			other := newVolume("other", "data")
			other.Path = v.Path
			deletedOnPurpose(s, other)
			s.held["b"], s.held["a"] = s.held["a"][1:], s.held["a"][:1]
		}, "data", `a:\S+ skip .*one of 2.*\nb:\S+ skip .*one of 2.*`},
		{"a new claim beside a retained volume", func(s *site, v *nodeapi.Volume) {
			reinstalled(s, v)
			s.held["a"][0].Path = "/disk/pv"
		}, "", ``},
		{"a claim that waits", func(s *site, v *nodeapi.Volume) {
			s.put("a", v)
			s.claim("data", "", corev1.ClaimPending)
		}, "", `\S+ create .*`},
		{"a Lost claim", func(s *site, v *nodeapi.Volume) {
			s.put("a", v)
			s.claim("data", "pv", corev1.ClaimLost)
		}, "", `\S+ create .*`},
		{"a claim that asks for more", func(s *site, v *nodeapi.Volume) {
			s.put("a", v)
			s.claim("data", "", corev1.ClaimPending).Spec.Resources.Requests = size(2 << 20)
		}, "", `\S+ skip \[\] Its claim shop/data asks for 2Mi, and the volume has 1Mi\. Run.*`},
		{"a claim that was made again", func(s *site, v *nodeapi.Volume) {
			s.put("a", v)
			s.bound(s.put("b", newVolume("new", "data")), "b")
		},
			"a:/disk/pv", `\S+ skip .*made again.*trash restore \S+ data-old -n shop.*`},
		{"a volume being provisioned", func(s *site, _ *nodeapi.Volume) {
			s.put("a", newVolume("pvc-"+string(s.claim("data", "", corev1.ClaimPending).UID), "data"))
		}, "", ``},
		{"two records of one claim", twoRecords, "data", `a:\S+ skip .*one of 2.*\nb:\S+ skip .*one of 2.*`},
		{"one of them chosen", twoRecords, "older", `b:/disk/older create .*`},
		{"both of them chosen", twoRecords, "older pv", `error: .*both for claim shop/data.*`},
		{"a claim that is spoken for", func(s *site, v *nodeapi.Volume) {
			twoRecords(s, v)
			s.released(v, "a").Spec.ClaimRef.UID = ""
		}, "older", `\S+ skip .*PV pv is reserved.*`},
		{"both ends of a move", bothEnds, "", `a:\S+ skip .*is fenced.*\nb:\S+ skip .*is arrived.*`},
		{"the source chosen", bothEnds, "a:/disk/pv", `a:\S+ create .*Node b then puts in the trash.*`},
		{"the destination chosen", bothEnds, "b:/disk/pv", `b:\S+ create .*`},
		{"one end alone", func(s *site, v *nodeapi.Volume) {
			s.put("a", v).Moving = volume.Fenced
		}, "", `\S+ skip .*may have newer data.*`},
		{"half a copy", func(s *site, v *nodeapi.Volume) {
			s.put("a", v).Moving = volume.Incoming
		}, "pv", `error: no node.*`},
		{"the end that was not chosen", func(s *site, v *nodeapi.Volume) {
			s.bound(s.put("a", v), "a")
			s.put("b", newVolume("pv", "data"))
		},
			"b:/disk/pv", `\S+ skip .*another copy, on node a.*`},
		{"an ephemeral volume", func(s *site, v *nodeapi.Volume) {
			s.put("a", v).Binding = &volume.Binding{Ephemeral: true}
		}, "", `\S+ skip .*ephemeral.*`},
		{"missing data", func(s *site, v *nodeapi.Volume) {
			s.put("a", v).Problem = "it is missing"
		}, "data", `\S+ skip .*it is missing.*`},
		{"a directory that local-path has back", func(s *site, v *nodeapi.Volume) {
			pv := s.released(s.put("a", v), "a")
			pv.Spec.CSI, pv.Spec.HostPath = nil, &corev1.HostPathVolumeSource{Path: v.Path}
		}, "", `\S+ skip .*not the driver's.*`},
		{"a path that a shell would read", func(s *site, v *nodeapi.Volume) {
			v.Path = "/disk/$(it's)"
			twoRecords(s, v)
		}, "", `.*recover 'a:/disk/\$\(it'\\''s\)'\]\n.*`},
	} {
		t.Run(c.name, func(t *testing.T) {
			s := newSite(t)
			c.set(s, newVolume("pv", "data"))
			if got := s.plan(strings.Fields(c.chosen)...); !regexp.MustCompile(`\A` + c.want + `\z`).MatchString(got) {
				t.Errorf("got\n%s\nwant\n%s", got, c.want)
			}
		})
	}
}

func TestAGrowthThatMissedTheDiskStartsOver(t *testing.T) {
	s, v := newSite(t), newVolume("pv", "data")
	pv, _ := s.bound(s.put("a", v), "gone")
	pv.Spec.Capacity = size(2 << 20)
	c, _ := s.cluster()
	p, err := PlanRecovery(t.Context(), c, Request{})
	if err != nil {
		t.Fatal(err)
	}
	if got := p.Items[0].relocated(pv); got.Spec.Capacity.Storage().Value() != v.Size || pvinfo.PinnedTo(got) != "a" ||
		pvinfo.Path(got) != v.Path {
		t.Errorf("got %v", got.Spec)
	}
}

// scatter puts volumes and their copies on the nodes, and under even seeds names some of them.
func scatter(s *site, seed uint64) (works, claimed map[string]bool, names []string) {
	random := rand.New(rand.NewPCG(seed, 0))
	one := func(of ...string) string { return of[random.IntN(len(of))] }
	works, claimed = map[string]bool{}, map[string]bool{}
	for i := range 4 {
		v, home := newVolume(fmt.Sprint("pv", i), one("x", "y", "z")), one("a", "b", "gone", "")
		bound := home != "" && !claimed[v.Claim.Name]
		if bound {
			s.bound(v, home)
			claimed[v.Claim.Name] = true
		}
		for node := range strings.SplitSeq(one("a", "b", "a b"), " ") {
			s.put(node, from(home, v))
			works[v.Claim.Name] = works[v.Claim.Name] || bound && node == home
			if seed%2 == 0 && random.IntN(2) == 0 {
				names = append(names, node+":"+v.Path)
			}
		}
	}
	return works, claimed, names
}

func TestNoPlanTakesAClaimThatWorksOrBindsOneTwice(t *testing.T) {
	for seed := range uint64(300) {
		s := newSite(t)
		works, claimed, names := scatter(s, seed)
		c, _ := s.cluster()
		p, err := PlanRecovery(t.Context(), c, Request{Names: names})
		if err != nil {
			if !strings.Contains(err.Error(), "only one of them") {
				t.Fatalf("seed %d: %v", seed, err)
			}
			continue
		}
		for _, item := range p.Items {
			if item.Action != Skip && (works[item.Claim.Name] || item.Action == Create && claimed[item.Claim.Name]) {
				t.Fatalf("seed %d: %+v", seed, item)
			}
			works[item.Claim.Name] = works[item.Claim.Name] || item.Action != Skip
		}
	}
}

// forbiddenNodes may not be reached by this user.
type forbiddenNodes struct{ *site }

func (forbiddenNodes) Run(_ context.Context, node string, _, _ any, _ ...string) error {
	return fmt.Errorf("node %s: %w", node, nodeexec.ErrForbidden)
}

func TestAUserWhoMayNotAskTheNodesGetsNoPlan(t *testing.T) {
	s := newSite(t)
	c, _ := s.cluster()
	c.Nodes = forbiddenNodes{s}
	if _, err := PlanForget(t.Context(), c, "gone"); !errors.Is(err, nodeexec.ErrForbidden) {
		t.Errorf("got %v", err)
	}
}
