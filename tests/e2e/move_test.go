//go:build e2e

package e2e

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

type moveStep struct {
	State, Move, From, To, Waiting string
	Volumes                        []struct {
		Claim struct{ Namespace, Name string }
	}
	CopiedBytes int64
}

// awaitMove waits until the list has a move of the scenario's that is under way, and that holds accepts.
func (a asker) awaitMove(what string, holds func(moveStep) bool) (found moveStep) {
	a.t.Helper()
	a.s.Eventually(what, func() error {
		var list struct{ Items []moveStep }
		err := a.decode(&list, "move", "--list")
		for _, found = range list.Items {
			if found.Volumes[0].Claim.Namespace == a.s.Namespace && found.State == "moving" && holds(found) {
				return nil
			}
		}
		return fmt.Errorf("the moves are %+v (%w)", list.Items, err)
	})
	return found
}

// start runs the plugin in the background. Read what it said only after Wait.
func (a asker) start(args ...string) (cmd *exec.Cmd, said *bytes.Buffer) {
	cmd, err := a.s.PluginCommand(a.t.Context(), slices.Concat(args, a.flags)...)
	a.s.Must(err)
	said = new(bytes.Buffer)
	cmd.Stdout, cmd.Stderr = said, said
	a.s.Must(cmd.Start())
	return cmd, said
}

func TestAStatefulSetIsMovedWhileItWrites(t *testing.T) {
	s := parallel(t)
	admin, nodes := asAdmin(t, s), s.SharedNodes(2)
	from, to := nodes[0], nodes[1]
	s.CreateClaim("data", harness.SelectedNode(from))
	// A record is acknowledged in the log once it is synced.
	pod := s.RunStatefulPod("db", harness.Mount("data"),
		harness.Script(`touch /data/records; n=$(wc -l </data/records); echo $n >/tmp/found
		while :; do n=$((n + 1)); echo $n >>/data/records; sync /data/records; echo $n; sleep 0.02; done`))
	ballast := s.Exec("db-0", `head -c 33554432 /dev/urandom >/data/ballast; md5sum /data/ballast`)
	old := s.WaitVolume("data")
	copying := func(m moveStep) bool { return m.CopiedBytes > 0 }
	slowMove := []string{"move", "data", "--to", to.Name, "--rate=64Ki", "--yes"}

	admin.refuses("pass --yes", "move", "data", "--to", to.Name)
	admin.run("move", "data", "--to", to.Name, "--dry-run")
	admin.refuses("neither a move under way", "move", "--cancel", "data", "--yes")

	command, said := admin.start(slowMove...)
	admin.awaitMove("the copy to begin", copying)
	contains(t, "the volumes", admin.run("volumes"), "incoming")
	for _, orphan := range admin.list("volumes", "--orphans", "--node", to.Name) {
		equal(t, "the copy is an orphan", orphan.Claim.Namespace == s.Namespace, false)
	}
	contains(t, "the cancellation", admin.run("move", "--cancel", "data", "--yes"), "it was cancelled")
	_ = command.Wait() // its status is checked
	equal(t, "the status of a move that was cancelled", command.ProcessState.ExitCode(), 1)
	contains(t, "its output", said.String(), "Did not move")
	s.WaitNoTrace(to, harness.DefaultDisk, old.PV.Name)
	equal(t, "the PV after that", s.WaitVolume("data").PV.Spec.CSI.VolumeHandle, old.PV.Spec.CSI.VolumeHandle)

	kubectl(s, "-n", s.Namespace, "create", "poddisruptionbudget", "quorum", "--selector=name=db", "--min-available=1")
	command, _ = admin.start(slowMove...)
	begun := admin.awaitMove("the copy to begin again", copying)
	s.Must(command.Process.Kill())
	_ = command.Wait() // it was killed

	command, said = admin.start("move", "data", "--to", to.Name, "--rate=0")
	held := admin.awaitMove("the budget to hold the move", func(m moveStep) bool {
		return strings.Contains(m.Waiting, "quorum")
	})
	equal(t, "the move that a second command follows", held.Move, begun.Move)
	s.Must(command.Process.Signal(os.Interrupt))
	_ = command.Wait() // its status is checked
	equal(t, "the status after Ctrl-C", command.ProcessState.ExitCode(), 130)
	contains(t, "its output", said.String(), "kubectl localpath move --cancel "+begun.Move)
	t.Log(said)
	admin.refuses("on its way to "+to.Name, "move", "data", "--to", from.Name, "--yes")
	equal(t, "the container so far", harness.Container(s.Pod("db-0"), "main").ContainerID,
		harness.Container(pod, "main").ContainerID)

	log, err := s.Client.CoreV1().Pods(s.Namespace).GetLogs("db-0",
		&corev1.PodLogOptions{Follow: true, TailLines: new(int64(2))}).Stream(s.Ctx)
	s.Must(err)
	defer log.Close()
	kubectl(s, "-n", s.Namespace, "delete", "poddisruptionbudget", "quorum")
	contains(t, "the outcome", admin.run("move", "data"), "Moved "+s.Namespace+"/data to "+to.Name)
	logged, _ := io.ReadAll(log) // it ends with the container, and not always cleanly
	var acknowledged int64
	for line := range strings.Lines(string(logged)) {
		if strings.Trim(line, "0123456789") == "\n" && line != "\n" {
			acknowledged = number(s, strings.TrimSpace(line))
		}
	}

	equal(t, "the pod's node", waitSuccessor(s, pod).Spec.NodeName, to.Name)
	found := number(s, s.Exec("db-0", `until [ -s /tmp/found ]; do sleep 0.1; done; cat /tmp/found`))
	if acknowledged == 0 || found < acknowledged {
		t.Fatalf("the new pod found %d records, and the old one had acknowledged %d", found, acknowledged)
	}
	equal(t, "the first record out of place",
		s.Exec("db-0", `head -n "$1" /data/records | awk '$1 != NR {print NR; exit}'`, fmt.Sprint(found)), "")
	equal(t, "the other file", s.Exec("db-0", "md5sum /data/ballast"), ballast)
	waitOnlyInTrash(s, from, old.PV.Name)
	admin.run("move", "data", "--to", to.Name) // there is nothing left to do, or to confirm
}

func waitSuccessor(s *harness.Scenario, old *corev1.Pod) *corev1.Pod {
	s.Eventually("pod "+old.Name+" to be made again", func() error {
		pod, err := s.Client.CoreV1().Pods(s.Namespace).Get(s.Ctx, old.Name, metav1.GetOptions{})
		if err == nil && pod.UID == old.UID {
			return fmt.Errorf("it is still on %s", pod.Spec.NodeName)
		}
		return err
	})
	return s.WaitRunning(old.Name)
}

func TestAPodsClaimsMoveTogetherAndThenGrowAndAreErased(t *testing.T) {
	s := parallel(t)
	admin, nodes := asAdmin(t, s), s.SharedNodes(2)
	from, to := nodes[1], nodes[0]
	xfs := s.CreateClass(harness.Parameters(map[string]string{
		"sizeLimit": "hard", "backend": "image", "fstype": "xfs",
	}))
	claims := []string{"soft", "image", "raw"}
	s.CreateClaim("soft", harness.SelectedNode(from))
	s.CreateClaim("image", harness.SelectedNode(from), harness.Class(xfs), harness.Size("320Mi"))
	s.CreateClaim("raw", harness.SelectedNode(from), harness.Class(harness.SizedClass), harness.Size("16Mi"),
		harness.Block)
	pod := s.RunStatefulPod("app", harness.Mount("soft"), harness.Mount("image"), harness.Device("raw"))
	const sums = `md5sum /soft/file /image/file /dev/raw`
	before := s.Exec("app-0", `for to in /soft/file /image/file /dev/raw; `+
		`do dd if=/dev/urandom of=$to bs=1M seek=2 count=3 conv=fsync 2>/dev/null; done; `+sums)

	var report struct{ Items []moveStep }
	s.Must(admin.decode(&report, "move", "pvc/soft", "--to", to.Name, "--yes"))
	equal(t, "the moves", len(report.Items), 1)
	equal(t, "the move", fmt.Sprint(report.Items[0].State, len(report.Items[0].Volumes)), "moved3")
	equal(t, "the pod's node", waitSuccessor(s, pod).Spec.NodeName, to.Name)
	equal(t, "the content", s.Exec("app-0", sums), before)

	for claim, size := range map[string]string{"soft": "32Mi", "image": "640Mi", "raw": "32Mi"} {
		s.Request(claim, size)
		s.WaitSize(claim, size)
	}
	between(t, "the image's size", dfSize(s, "app-0", "/image"), 500<<20, 800<<20)
	equal(t, "the device's size", s.Exec("app-0", "wc -c </dev/raw"), fmt.Sprint(32<<20))

	kubectl(s, "-n", s.Namespace, "delete", "statefulset", "app")
	for _, claim := range claims {
		moved := s.WaitVolume(claim)
		equal(t, "the node of "+claim, moved.Node.Name, to.Name)
		s.DeleteClaim(claim)
		s.WaitErased(moved)
		waitOnlyInTrash(s, from, moved.PV.Name)
	}
}

func TestANodeIsEmptiedOfWhatCanLeave(t *testing.T) {
	s := parallel(t)
	admin, shared, small := asAdmin(t, s), s.SharedNodes(1)[0], bootWithDisk(s, "128M")
	s.CreateClaim("large", harness.SelectedNode(shared), harness.Class(harness.SizedClass), harness.Size("256Mi"))
	for _, claim := range []string{"free", "selected", "named", "bare", "idle"} {
		s.CreateClaim(claim, harness.SelectedNode(small))
	}
	idle := s.WaitVolume("idle")
	small.Run(`echo kept >"$1/file"`, idle.Path)
	free := s.RunStatefulPod("free", harness.Mount("free"), harness.Tolerate(small))
	s.Exec("free-0", "echo kept >/free/file")
	stay := []*corev1.Pod{
		s.RunStatefulPod("large", harness.Mount("large"), harness.Tolerate(small)),
		s.RunStatefulPod("selected", harness.Mount("selected"), harness.On(small)),
		s.RunStatefulPod("named", harness.Mount("named"), nodeName(small)),
		s.RunPod("bare", harness.Mount("bare"), harness.Tolerate(small)),
	}

	admin.refuses("has room for", "move", "large", "--to", small.Name, "--yes")
	admin.refuses("pod selected-0 cannot run there: its nodeSelector", "move", "free", "selected", "--to",
		shared.Name, "--yes")
	equal(t, "the node of a claim that was named with a refused one", s.WaitVolume("free").Node.Name, small.Name)

	moved, said, err := s.PluginStreams(slices.Concat([]string{"move", "--from", small.Name, "--yes"}, admin.flags)...)
	t.Log(said + "\n" + moved)
	equal(t, "a move that leaves claims behind fails", err != nil, true)
	for _, words := range []string{
		"its nodeSelector", "its nodeName is " + small.Name, "pod bare again", "kubectl cordon " + small.Name,
	} {
		contains(t, "the plan", said, words)
	}
	equal(t, "the moves", strings.Count(moved, "Moved "), 2)
	equal(t, "the pod has left", waitSuccessor(s, free).Spec.NodeName != small.Name, true)
	equal(t, "its file", s.Exec("free-0", "cat /free/file"), "kept")
	equal(t, "the file of the claim with no pod", s.WaitVolume("idle").ReadFile("file"), "kept")
	waitOnlyInTrash(s, small, idle.PV.Name)
	for _, pod := range stay {
		equal(t, "the container of "+pod.Name, harness.Container(s.Pod(pod.Name), "main").ContainerID,
			harness.Container(pod, "main").ContainerID)
	}

	admin.run("move", "bare", "--to", shared.Name, "--force", "--yes")
	equal(t, "the node of the claim that was forced", s.WaitVolume("bare").Node.Name, shared.Name)
}
