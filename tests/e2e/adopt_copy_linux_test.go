//go:build e2e

package e2e

import (
	"bufio"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/copyin"
	"github.com/localpath-csi/localpath-csi/tests/harness"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
	"github.com/localpath-csi/localpath-csi/tests/treetest"
)

// counting has a pod add numbered lines to /data/log, and a last one that takes a second when it is told to stop.
func counting(pod *corev1.Pod) {
	pod.Spec.TerminationGracePeriodSeconds = new(int64(30))
	pod.Spec.Containers[0].Command = []string{"sh", "-ec", `
		touch /data/log; n=$(wc -l </data/log)
		trap 'sleep 1; echo "$((n+1)) stopped" >>/data/log; exit' TERM
		while :; do echo "$((n+=1))" >>/data/log; sleep 0.2; done`}
}

// wantCounted checks that no line is lost, and that the pod has been stopped so often.
func wantCounted(t *testing.T, s *harness.Scenario, stops int) {
	t.Helper()
	const pod = "db-0"
	s.WaitRunning(pod)
	log := s.Exec(pod, "cat /data/log")
	for i, line := range strings.Split(log, "\n") {
		equal(t, "a line of the log", strings.TrimSuffix(line, " stopped"), strconv.Itoa(i+1))
	}
	if got := strings.Count(log, "stopped"); got < stops {
		t.Fatalf("the log has %d last lines, want %d:\n%s", got, stops, log)
	}
}

func adoptCopy(t *testing.T, s *harness.Scenario, args ...string) []copyin.Step {
	t.Helper()
	out, err := s.Plugin(append([]string{"adopt", "--copy", "-n", s.Namespace, "--yes", "-o", "json"}, args...)...)
	s.Must(err)
	var result struct{ Steps []copyin.Step }
	s.Must(json.Unmarshal([]byte(out), &result))
	return result.Steps
}

func (d otherDriver) dir(pv *corev1.PersistentVolume) string {
	return filepath.Join(d.folder, pv.Spec.CSI.VolumeHandle)
}

// fillOddly writes what a careless copy gets wrong.
func fillOddly(t *testing.T, dir string) {
	testenv.Write(t, dir+"/private/key", "secret")
	for _, err := range []error{
		os.Chown(dir+"/private/key", 70, 71), os.Chmod(dir+"/private/key", 0o400), os.Chmod(dir+"/private", 0o700),
		os.Link(dir+"/private/key", dir+"/link"), os.Symlink("/etc/passwd", dir+"/symlink"),
		unix.Mkfifo(dir+"/fifo", 0o640),
		unix.Setxattr(dir+"/link", "user.note", []byte("a"), 0),
		unix.Setxattr(dir+"/link", "trusted.note", []byte("b"), 0),
		os.WriteFile(dir+"/sparse", []byte("start"), 0o644), os.Truncate(dir+"/sparse", 32<<20),
	} {
		testenv.Must(t, err)
	}
}

func wantNoCopyLeft(s *harness.Scenario, claim *corev1.PersistentVolumeClaim) {
	s.Eventually("the copy's objects to go", func() error {
		left, err := s.Kubectl("get", "pods,pvc,configmaps", "-n", v1alpha1.Namespace, "-o", "name",
			"-l", v1alpha1.CopyLabel+"=copy-"+string(claim.UID))
		if err == nil && left != "" {
			err = fmt.Errorf("there are still %s", left)
		}
		return err
	})
}

func TestAdoptCopy(t *testing.T) {
	d := startOtherDriver(t, parallel(t))
	for name, test := range map[string]func(*testing.T, *harness.Scenario, otherDriver){
		"there and back": copyThereAndBack, "killed": copyKilled, "no pod": copyWithNoPod, "raw": copyRawDevice,
	} {
		t.Run(name, func(t *testing.T) { test(t, parallel(t), d) })
	}
}

func copyThereAndBack(t *testing.T, s *harness.Scenario, d otherDriver) {
	data, files := s.CreateClaim("data", harness.Class(d.name)), s.CreateClaim("files", harness.Class(d.name))
	old := s.WaitBound("files")
	s.RunStatefulPod("db", harness.Mount("data"), harness.Mount("files"), counting, harness.OnAny(d.nodes...))
	fillOddly(t, d.dir(old))
	want := treetest.Inventory(t, d.dir(old))

	plan := adoptCopy(t, s, "data", "files", "--dry-run")
	equal(t, "the steps", len(plan), 1)
	equal(t, "whether it copies while the pod runs", plan[0].Live, true)
	equal(t, "the PVs after a dry run", len(s.PVs()), 2)

	kubectl(s, "label", "--namespace", s.Namespace, "pvc", "data", "files", "tier=gold")
	class := s.CreateClass(harness.Parameters(map[string]string{
		"pathPattern": "{{ .PVC.Namespace }}/{{ .PVC.Name }}/{{ .PVC.Labels.tier }}",
	}))
	t.Logf("the app was down for %vs", adoptCopy(t, s, "data", "files", "--class", class)[0].DowntimeSeconds)
	wantCounted(t, s, 1)
	copied := s.WaitVolume("files")
	equal(t, "the claim", s.Claim("files").UID, files.UID)
	contains(t, "the path", copied.Path, "/"+s.Namespace+"/files/gold")
	equal(t, "the node of the other claim", s.WaitVolume("data").Node.Name, copied.Node.Name)
	equal(t, "the policy", copied.PV.Spec.PersistentVolumeReclaimPolicy, corev1.PersistentVolumeReclaimDelete)
	inView := t.TempDir() + "/copy" // the node's own folders are hidden from this process
	copied.Node.Run(`cp -a "$1" "$2"`, copied.Path, inView)
	for _, dir := range []string{inView, d.dir(old)} {
		if got := treetest.Inventory(t, dir); !slices.Equal(got, want) {
			t.Fatalf("%s has\n%s\nwant\n%s", dir, strings.Join(got, "\n"), strings.Join(want, "\n"))
		}
	}
	equal(t, "the sparse file", s.Exec("db-0", "[ $(stat -c %b /files/sparse) -lt 100 ] && echo sparse"), "sparse")
	kept := s.WaitPV(old.Name+"-old", corev1.VolumeReleased)
	equal(t, "the old volume's policy", kept.Spec.PersistentVolumeReclaimPolicy, corev1.PersistentVolumeReclaimRetain)
	wantNoCopyLeft(s, data)

	s.Exec("db-0", "echo later >/files/later; rm /files/fifo")
	t.Logf("the undo took the app down for %vs", adoptCopy(t, s, "data", "files", "--undo")[0].DowntimeSeconds)
	wantCounted(t, s, 2)
	equal(t, "the volume", s.WaitBound("files").Spec.CSI.VolumeHandle, old.Spec.CSI.VolumeHandle)
	equal(t, "what was written since", s.Exec("db-0", "cat /files/later; [ ! -e /files/fifo ]"), "later")
	wantNoCopyLeft(s, data)

	adoptCopy(t, s, "data", "files", "--release")
	s.WaitNoTrace(copied.Node, harness.DefaultDisk, s.Namespace) // its folder goes with the last volume
	testenv.WantFile(t, d.dir(old)+"/later", "later\n")
}

// copyKilled kills the plugin while the app is stopped, and runs it again.
func copyKilled(t *testing.T, s *harness.Scenario, d otherDriver) {
	claim := s.CreateClaim("data", harness.Class(d.name), harness.Size("64Mi"))
	old := s.WaitBound("data")
	s.RunStatefulPod("db", harness.Mount("data"), counting, harness.OnAny(d.nodes...))
	args := []string{"adopt", "--copy", "-n", s.Namespace, "--yes", "--class", harness.SizedClass, "data"}
	cmd, err := s.PluginCommand(s.Ctx, args...)
	s.Must(err)
	progress, err := cmd.StderrPipe()
	s.Must(err)
	s.Must(cmd.Start())
	for lines := bufio.NewScanner(progress); lines.Scan() && !strings.Contains(lines.Text(), "copying the rest"); {
		t.Log(lines.Text())
	}
	s.Must(cmd.Process.Signal(syscall.SIGKILL))
	contains(t, "the plugin's end", fmt.Sprint(cmd.Wait()), "killed")
	equal(t, "the claim behind the fence", s.Claim("data").Status.Phase, corev1.ClaimLost)
	explained, _ := s.Plugin("explain", "-n", s.Namespace, "data")
	contains(t, "the explanation", explained, "kubectl localpath adopt --copy data -n "+s.Namespace)
	s.Eventually("the copier to end by itself", func() error {
		name := "copy-" + string(claim.UID)
		pod, err := s.Client.CoreV1().Pods(v1alpha1.Namespace).Get(s.Ctx, name, metav1.GetOptions{})
		if err == nil && pod.Status.Phase == corev1.PodRunning {
			err = fmt.Errorf("it is %s", pod.Status.Phase)
		}
		return err
	})

	_, err = s.Plugin(args...)
	s.Must(err)
	wantCounted(t, s, 1)
	s.WaitVolume("data")
	wantNoCopyLeft(s, claim)

	adoptCopy(t, s, "data", "--release")
	if _, err := os.Stat(d.dir(old)); !os.IsNotExist(err) {
		t.Fatalf("its driver has not erased the old volume: %v", err)
	}
	wantCounted(t, s, 1)
}

func copyWithNoPod(t *testing.T, s *harness.Scenario, d otherDriver) {
	claim := s.CreateClaim("data", harness.Class(d.name), harness.Size("32Mi"))
	old := s.WaitBound("data")
	testenv.Write(t, d.dir(old)+"/large", strings.Repeat("x", 48<<20))
	node := "--node=" + d.nodes[1].Name

	_, err := s.Plugin("adopt", "--copy", "-n", s.Namespace, "--yes", "--class", harness.SizedClass, node, "data")
	contains(t, "the failure", fmt.Sprint(err), "does not fit")
	now := s.WaitBound("data")
	equal(t, "the PV", now.UID, old.UID)
	equal(t, "its policy", now.Spec.PersistentVolumeReclaimPolicy, corev1.PersistentVolumeReclaimDelete)
	wantNoCopyLeft(s, claim)
	s.Eventually("the second PV to go", func() error {
		return harness.Gone(s.Client.CoreV1().PersistentVolumes().Get(s.Ctx, old.Name+"-old", metav1.GetOptions{}))
	})

	adoptCopy(t, s, "--class", harness.SizedClass, node, "--size", "80Mi", "data")
	s.RunPod("reader", harness.Mount("data"))
	equal(t, "the node", s.Pod("reader").Spec.NodeName, d.nodes[1].Name)
	equal(t, "the file", s.Exec("reader", "wc -c </data/large"), strconv.Itoa(48<<20))
}

// copyRawDevice has a claim whose size is no whole MiB, beside one with files. Its pod never syncs the device.
func copyRawDevice(t *testing.T, s *harness.Scenario, d otherDriver) {
	const size = 24<<20 + 1024
	claim := s.CreateClaim("raw", harness.Class(d.name), harness.Block, harness.Size(strconv.Itoa(size)))
	s.CreateClaim("data", harness.Class(d.name))
	old := s.WaitBound("raw")
	s.RunStatefulPod("db", harness.Mount("data"), harness.Device("raw"), counting, harness.OnAny(d.nodes...))
	const sum = `head -c "$1" /dev/raw | sha256sum`
	scribble := func(offset int) string {
		return s.Exec("db-0", `dd if=/dev/urandom of=/dev/raw bs=1024 seek="$2" count=2049 2>/dev/null; `+sum,
			strconv.Itoa(size), strconv.Itoa(offset>>10))
	}
	want := scribble(22 << 20)

	step := adoptCopy(t, s, "raw", "data")[0]
	t.Logf("the app was down for %vs", step.DowntimeSeconds)
	equal(t, "whether it copies while the pod runs", step.Live, false)
	wantCounted(t, s, 1)
	equal(t, "the driver", s.WaitBound("raw").Spec.CSI.Driver, harness.DriverName)
	equal(t, "the copy", s.Exec("db-0", sum, strconv.Itoa(size)), want)

	want = scribble(1 << 20)
	adoptCopy(t, s, "raw", "data", "--undo")
	wantCounted(t, s, 2)
	equal(t, "the volume", s.WaitBound("raw").Spec.CSI.VolumeHandle, old.Spec.CSI.VolumeHandle)
	equal(t, "the old device", s.Exec("db-0", sum, strconv.Itoa(size)), want)
	adoptCopy(t, s, "raw", "data", "--release")
	wantNoCopyLeft(s, claim)
}
