package plugin

import (
	"cmp"
	"fmt"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/moveplan"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/kubetest"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

// mirrored is claim data on node a, which has just stopped being Ready, with a whole standby on b.
type mirrored struct {
	*fixture
	a, b   *corev1.Node // a may be nil
	pv     *corev1.PersistentVolume
	claim  *corev1.PersistentVolumeClaim
	report v1alpha1.StandbyReport
	auto   bool
	others []runtime.Object
}

var instant = time.Date(2026, 3, 1, 14, 0, 0, 0, time.UTC)

func newMirrored(t *testing.T, changes ...func(*mirrored)) *mirrored {
	m, id := &mirrored{fixture: newFixture(t)}, volume.NewID(volume.NewDiskID(), "pv-data")
	core, get := m.client.CoreV1(), metav1.GetOptions{}
	m.a, _ = core.Nodes().Get(t.Context(), "a", get)
	m.b, _ = core.Nodes().Get(t.Context(), "b", get)
	m.pv, _ = core.PersistentVolumes().Get(t.Context(), "pv-data", get)
	m.claim, _ = core.PersistentVolumeClaims("shop").Get(t.Context(), "data", get)
	m.a.Status.Conditions[0].Status, m.down = corev1.ConditionUnknown, "a"
	m.pv.Spec.CSI.VolumeHandle, m.pv.Spec.NodeAffinity = string(id), pvinfo.Affinity("a")
	m.claim.UID, m.pv.Spec.ClaimRef.UID = "claim", "claim"
	m.claim.Annotations = map[string]string{"localpath.csi/standby": "1m"}
	m.report = v1alpha1.StandbyReport{
		Source: id, Token: "t", Whole: true, Quiet: true, Instant: metav1.NewTime(instant), LossSeconds: 42,
	}
	m.held.Standbys = []nodeapi.Volume{{Source: id, Standby: &nodeapi.Standby{Instant: instant, AgeSeconds: 95}}}
	for _, change := range changes {
		change(m)
	}
	m.pv.Annotations = map[string]string{v1alpha1.StandbyAnnotation: fmt.Sprintf(
		`{"volume": %q, "node": "b", "token": "t", "group": ["pv-data"], "ageSeconds": 60, "auto": %v}`, id, m.auto)}
	objects := append([]runtime.Object{m.b, m.pv, m.claim}, m.others...)
	if m.a != nil {
		objects = append(objects, m.a)
	}
	reporter := &v1alpha1.LocalPathNode{ObjectMeta: m.b.ObjectMeta}
	reporter.Status.Standbys = map[string]v1alpha1.StandbyReport{"pv-data": m.report}
	m.api = kubetest.NewServer(t, append(objects, reporter)...)
	m.cluster.Kube, m.cluster.API = fake.NewSimpleClientset(objects...), m.api.Client
	return m
}

func tainted(m *mirrored)   { m.a.Spec.Taints = []corev1.Taint{{Key: corev1.TaintNodeOutOfService}} }
func deleted(m *mirrored)   { m.a = nil }
func diskless(m *mirrored)  { m.a.Status.Conditions[0].Status, m.down = corev1.ConditionTrue, "" }
func mute(m *mirrored)      { m.a.Status.Conditions[0].Status = corev1.ConditionTrue }
func automatic(m *mirrored) { m.auto, m.claim.Annotations["localpath.csi/failover"] = true, "auto" }
func manual(m *mirrored)    { m.claim.Annotations["localpath.csi/failover"] = "manual" }
func restoring(m *mirrored) { m.claim.Annotations["localpath.csi/onNodeLoss"] = "restore" }
func expired(m *mirrored)   { m.report.Expired = true }
func tooOld(m *mirrored)    { m.report.LossSeconds = 601 }
func torn(m *mirrored)      { m.report.Whole, m.held.Standbys = false, nil }
func stale(m *mirrored)     { m.report.Token = "earlier" }

func heard(m *mirrored) {
	m.report.Quiet, m.report.Instant, m.report.LossSeconds = false, metav1.Time{}, 0
}

func serving(s nodeapi.Standby) func(*mirrored) {
	return func(m *mirrored) {
		diskless(m)
		heard(m)
		s.Node, s.MaxAgeSeconds, m.bare = "b", 60, "b"
		m.held.Volumes = []nodeapi.Volume{{ID: m.report.Source, Backend: volume.Dir, Standby: &s}}
	}
}

var healthy = serving(nodeapi.Standby{Instant: instant, AgeSeconds: 12})

type changes = []func(*mirrored)

func (m *mirrored) moves() []v1alpha1.VolumeMove {
	all, err := m.cluster.Moves().All(m.t.Context())
	testenv.Must(m.t, err)
	return all
}

// begin is a command that was cut off once its move had begun.
func (m *mirrored) begin(r moveplan.FailoverRequest) *v1alpha1.VolumeMove {
	r.Claim = shop("data")
	plan, err := moveplan.PlanFailover(m.t.Context(), m.cluster, r)
	testenv.Must(m.t, err)
	testenv.Must(m.t, plan.Begin(m.t.Context(), m.cluster))
	return &m.moves()[0]
}

func (m *mirrored) end(move *v1alpha1.VolumeMove, reason string) {
	move.Status = v1alpha1.VolumeMoveStatus{
		Phase: v1alpha1.MoveEnded, From: "a", Volumes: move.Spec.Plan.Volumes, Reason: reason,
		Instant: metav1.NewTime(instant), LossSeconds: 43,
	}
	m.api.Put(move)
}

func TestWhatAFailoverWouldDo(t *testing.T) {
	const will, off = "Will fail over shop/data from a to b", "be sure that the machine is off"
	const refused = "error: nothing was changed"
	for name, c := range map[string]struct {
		changes changes
		request moveplan.FailoverRequest
		want    []string
	}{
		"tainted":   {changes: changes{tainted}, want: []string{will, "2026-03-01T14:00:00Z", "last 42s", success}},
		"deleted":   {changes: changes{deleted}, want: []string{will, success}},
		"no disk":   {changes: changes{diskless}, want: []string{will, success}},
		"expired":   {changes: changes{expired}, want: []string{will, success}},
		"not ready": {want: []string{"last 42s", "is not Ready", off, refused}},
		"mute":      {changes: changes{mute}, want: []string{"does not answer", off, refused}},
		"too old":   {changes: changes{tainted, tooOld}, want: []string{"10m1s of writes would be lost", refused}},
		"forced": {
			changes: changes{tooOld}, request: moveplan.FailoverRequest{Force: true}, want: []string{will, success},
		},
		"heard": {
			changes: changes{tainted, heard}, want: []string{"14:00:00Z", "later writes", "still hears", success},
		},
		"torn":    {changes: changes{tainted, torn}, want: []string{"error: ", "--from backup", "--from empty"}},
		"stale":   {changes: changes{tainted, stale, restoring}, want: []string{"error: ", "--from backup"}},
		"served":  {changes: changes{healthy}, want: []string{"nothing is lost", "from a to b", success}},
		"no copy": {changes: changes{healthy, torn}, want: []string{"error: ", "localpath move data"}},
		"backup": {
			changes: changes{tainted, torn}, request: moveplan.FailoverRequest{From: v1alpha1.ContentBackup},
			want: []string{will, "its last backup", success},
		},
		"backup of a node that may run": {
			changes: changes{torn, expired}, request: moveplan.FailoverRequest{From: v1alpha1.ContentBackup},
			want: []string{off, refused},
		},
		"empty beside a standby": {
			changes: changes{tainted}, request: moveplan.FailoverRequest{From: v1alpha1.ContentEmpty, Force: true},
			want: []string{"error: ", "leave out --from"},
		},
		"empty while served": {
			changes: changes{healthy, torn},
			request: moveplan.FailoverRequest{From: v1alpha1.ContentEmpty, Force: true},
			want:    []string{"error: ", "would give up its data"},
		},
		"no claim": {request: moveplan.FailoverRequest{Claim: shop("typo")}, want: []string{`no claim "typo"`}},
	} {
		t.Run(name, func(t *testing.T) {
			m := newMirrored(t, c.changes...)
			m.dryRun, c.request.Claim = true, cmp.Or(c.request.Claim, shop("data"))
			if m.expect(m.failover(t.Context(), c.request), c.want...); len(m.moves()) > 0 {
				t.Error("a dry run began a move")
			}
		})
	}
}

func TestOnlyForceLiftsTheLimitOnLoss(t *testing.T) {
	spec := newMirrored(t, tainted).begin(moveplan.FailoverRequest{}).Spec
	if v := spec.Plan.Volumes[0]; spec.Failover != v1alpha1.CauseRequested || *spec.MaxLossSeconds != 600 ||
		v.Content != v1alpha1.ContentStandby || v.Token != "t" {
		t.Errorf("got %+v with %+v", spec, v)
	}
	if spec = newMirrored(t).begin(moveplan.FailoverRequest{Force: true}).Spec; spec.MaxLossSeconds != nil {
		t.Errorf("forced: %+v", spec)
	}
	if spec = newMirrored(t, healthy).begin(moveplan.FailoverRequest{}).Spec; spec.Failover != "" || spec.To != "b" {
		t.Errorf("a switch-over: %+v", spec)
	}
}

func TestAnEmptyVolumeNeedsConfirmation(t *testing.T) {
	m := newMirrored(t, tainted, torn)
	m.yes = false
	err := m.failover(t.Context(), moveplan.FailoverRequest{Claim: shop("data"), From: v1alpha1.ContentEmpty})
	if m.expect(err, "none of its files", "pass --yes"); len(m.moves()) > 0 {
		t.Error("a move began")
	}
}

func TestFailoverWaitsForItsResult(t *testing.T) {
	for reason, want := range map[string][]string{
		"":            {"Failed over shop/data to b", "last 43s", success},
		"it is wrong": {"Did not fail over shop/data from a: it is wrong.", "error: left on the old node"},
	} {
		m, done := newMirrored(t, tainted), make(chan error)
		m.yes = false
		go func() { done <- m.failover(t.Context(), moveplan.FailoverRequest{Claim: shop("data")}) }()
		for len(m.moves()) == 0 {
			select {
			case err := <-done:
				t.Fatalf("it ended with no move: %v", err)
			case <-time.After(5 * time.Millisecond):
			}
		}
		m.end(&m.moves()[0], reason)
		m.expect(<-done, want...)
	}
}

func TestFailoverRunAgainFollowsItsMoveAndDoesNotSwitchBack(t *testing.T) {
	m, request := newMirrored(t, tainted), moveplan.FailoverRequest{Claim: shop("data")}
	move := m.begin(request)
	m.dryRun = true
	m.expect(m.failover(t.Context(), request), "Already moving", move.Name, success)
	m.expect((&moveRun{app: m.app, moves: m.cluster.Moves()}).list(t.Context()), "FAILOVER", "Requested", success)
	m.expect(m.explained("data"), "is failing over from node a to node b", success)

	m.end(move, "")
	m.pv.Spec.NodeAffinity, m.held.Volumes = pvinfo.Affinity("b"), []nodeapi.Volume{{ID: m.report.Source}}
	m.api.Put(m.pv)
	m.dryRun, m.output = false, "json"
	m.expect(m.failover(t.Context(), request), `"state": "moved"`, `"cause": "Requested"`, `"lossSeconds": 43`, success)
	if len(m.moves()) > 0 {
		t.Error("a move is left")
	}
}

func TestFailoverRefusesBadArguments(t *testing.T) {
	for args, want := range map[string]string{
		"": "one claim", "a b": "one claim", "data --from worker-1": "use backup or empty",
	} {
		root := (&app{}).rootCommand()
		root.SetArgs(strings.Fields("failover --kubeconfig=" + t.TempDir() + "/none " + args))
		if err := root.Execute(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("failover %s: got %v, want %q", args, err, want)
		}
	}
}
