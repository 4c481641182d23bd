//go:build bench

package bench

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

var (
	lossRounds   = size("BENCH_LOSSES", 1, 1)
	switchRounds = size("BENCH_SWITCHES", 3, 1)
)

// BenchmarkClusterFailoverTaint kills a node and at once taints it out of service.
func BenchmarkClusterFailoverTaint(b *testing.B) {
	l := startLab(b)
	b.Log(hastyIs)
	b.Log("an ordinary pod waits until its node is not ready, and then for Kubernetes' collector of pods")
	var ours, floor, ordinary []time.Duration
	for round := range lossRounds {
		node, name := l.AddNode(harness.NodeConfig{}), fmt.Sprint("app", round)
		app := l.runWithStandby(name, node)
		quickest, plain := l.runNear(name+"-hasty", node, hasty), l.runNear(name+"-plain", node)
		l.WaitStandby(name)
		node.Kill()
		back := l.timeReturns(func() { node.TaintOutOfService() }, app, quickest, plain)
		ours, floor = append(ours, back[0].sinceAct), append(floor, back[1].sinceAct)
		ordinary = append(ordinary, back[2].sinceAct)
		l.checkData(app)
	}
	const what = "From the taint to the pod running"
	reportReturn(what, median(ours), "hasty pod, no volume", median(floor), 15*time.Second)
	reportBeside(what, median(ours), "ordinary pod, no volume", median(ordinary))
}

// BenchmarkClusterFailoverAuto cuts a node's power, and does no more.
func BenchmarkClusterFailoverAuto(b *testing.B) {
	l := startLab(b)
	b.Log(hastyIs)
	b.Log("an ordinary pod of a StatefulSet would never come back")
	var ours, floor []time.Duration
	for round := range lossRounds {
		node, name := l.AddNode(harness.NodeConfig{}), fmt.Sprint("app", round)
		app := l.runWithStandby(name, node, harness.Annotated("failover", "auto"))
		quickest := l.runNear(name+"-hasty", node, hasty)
		l.WaitStandby(name)
		l.Eventually("the node's promise to stop its pods", func() error {
			guarded, err := l.Kubectl("get", "localpathnode", node.Name, "--output=jsonpath={.status.guarded}")
			if err == nil && guarded == "" {
				return errors.New("it has made none")
			}
			return err
		})
		back := l.timeReturns(node.CutPower, app, quickest)
		ours, floor = append(ours, back[0].sinceAct), append(floor, back[1].sinceAct)
		l.checkData(app)
	}
	reportReturn("From a power cut to the pod running, failover: auto", median(ours), "hasty pod, no volume",
		median(floor), 90*time.Second)
}

// BenchmarkClusterSwitchOver sends a pod to its standby and back, by the plugin and by a drain.
func BenchmarkClusterSwitchOver(b *testing.B) {
	l := startLab(b)
	l.runWithStandby("app", l.nodes[0])
	l.RunStatefulPod("plain")
	_, err := l.PluginPath() // builds it
	l.Must(err)
	byPlugin := func(*corev1.Pod) {
		_, err := l.Plugin("failover", "app", "--namespace", l.Namespace, "--node-timeout=1m", "--yes")
		l.Must(err)
	}
	byDrain := func(pod *corev1.Pod) { // of that pod alone, so that the controller stays
		_, err := l.Kubectl("drain", pod.Spec.NodeName, "--pod-selector=name="+pod.Labels["name"])
		l.Must(err)
	}
	trial := func(name string, evict func(*corev1.Pod)) func() time.Duration {
		return func() time.Duration {
			l.WaitStandby("app")
			pod := l.WaitRunning(name)
			back := l.timeReturns(func() { evict(pod) }, pod)
			_, err := l.Kubectl("uncordon", pod.Spec.NodeName)
			l.Must(err)
			l.checkData(l.Pod("app-0"))
			return back[0].sinceEviction
		}
	}
	took := takeTurns(b, switchRounds, trial("app-0", byPlugin), trial("app-0", byDrain), trial("plain-0", byDrain))
	for i, how := range []string{"kubectl localpath failover", "kubectl drain"} {
		reportReturn("From eviction to the pod running, "+how, took[i], "no volume", took[2], 5*time.Second)
	}
}

// runWithStandby runs a pod that keeps writing to a claim of the same name.
func (l *lab) runWithStandby(name string, node *harness.Node, options ...harness.ClaimOption) *corev1.Pod {
	l.CreateClaim(name, append(options, harness.SelectedNode(node), harness.Annotated("standby", "10s"))...)
	pod := l.RunStatefulPod(name, harness.Mount(name), harness.Tolerate(node), harness.Script(`cd /`+name+`
		while :; do date >>stamps; sync stamps; sleep 1; done`))
	l.Exec(pod.Name, `touch "/$1/kept"`, name)
	return pod
}

// checkData makes sure that a pod of runWithStandby has not come back quickly by coming back empty.
func (l *lab) checkData(pod *corev1.Pod) { l.Exec(pod.Name, `ls "/$1/kept"`, pod.Labels["name"]) }

// runNear runs a pod with no volume on a node, and leaves it free to go elsewhere.
func (l *lab) runNear(name string, node *harness.Node, options ...harness.PodOption) *corev1.Pod {
	pod := l.RunStatefulPod(name, append(options, harness.Tolerate(node), func(pod *corev1.Pod) {
		there := corev1.NodeSelectorTerm{MatchExpressions: []corev1.NodeSelectorRequirement{
			{Key: corev1.LabelHostname, Operator: corev1.NodeSelectorOpIn, Values: []string{node.Hostname}},
		}}
		pod.Spec.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{
			PreferredDuringSchedulingIgnoredDuringExecution: []corev1.PreferredSchedulingTerm{
				{Weight: 100, Preference: there},
			},
		}}
	})...)
	if pod.Spec.NodeName != node.Name {
		l.b.Fatalf("%s is on %s, want %s", pod.Name, pod.Spec.NodeName, node.Name)
	}
	return pod
}

const hastyIs = "a hasty pod has tolerationSeconds 0 for a lost node, and terminationGracePeriodSeconds 0, " +
	"so that its eviction waits for no kubelet"

func hasty(pod *corev1.Pod) {
	pod.Spec.TerminationGracePeriodSeconds = new(int64(0))
	for _, taint := range []string{corev1.TaintNodeNotReady, corev1.TaintNodeUnreachable} {
		pod.Spec.Tolerations = append(pod.Spec.Tolerations, corev1.Toleration{
			Key: taint, Operator: corev1.TolerationOpExists, Effect: corev1.TaintEffectNoExecute,
			TolerationSeconds: new(int64(0)),
		})
	}
}

// podReturn is how long it took until a pod's successor ran.
type podReturn struct{ sinceAct, sinceEviction time.Duration }

// timeReturns does one act, and times for each pod its return on another node.
func (l *lab) timeReturns(act func(), pods ...*corev1.Pod) (returns []podReturn) {
	var start time.Time
	evicted, back, nodes := make([]time.Time, len(pods)), make([]time.Time, len(pods)), make([]string, len(pods))
	l.timeUntil(l.Client.CoreV1().Pods(l.Namespace).Watch, len(pods), func(event watch.Event) bool {
		pod, ok := event.Object.(*corev1.Pod)
		i := slices.IndexFunc(pods, func(old *corev1.Pod) bool { return ok && old.Name == pod.Name })
		switch {
		case i < 0 || !back[i].IsZero():
		case pod.UID != pods[i].UID && running(event):
			back[i], nodes[i] = time.Now(), pod.Spec.NodeName
			return true
		case evicted[i].IsZero() && (pod.DeletionTimestamp != nil || deleted(event)):
			evicted[i] = time.Now()
		}
		return false
	}, func() {
		start = time.Now()
		act()
	})
	for i, pod := range pods {
		if nodes[i] == pod.Spec.NodeName {
			l.b.Fatalf("%s has come back on %s, where it was", pod.Name, nodes[i])
		}
		l.b.Logf("%s was evicted after %s, and ran after %s", pod.Name, short(evicted[i].Sub(start)),
			short(back[i].Sub(start)))
		returns = append(returns, podReturn{back[i].Sub(start), back[i].Sub(evicted[i])})
	}
	return returns
}

func median[T ~int64](samples []T) T {
	s := slices.Sorted(slices.Values(samples))
	return (s[(len(s)-1)/2] + s[len(s)/2]) / 2
}

// reportReturn records a time whose target is absolute, beside its floor.
func reportReturn(what string, measured time.Duration, floor string, its, limit time.Duration) {
	r, _ := comparison(what, measured, floor, its)
	r.target, r.result = "<= "+short(limit), verdict(measured <= limit)
	report = append(report, r)
}
