//go:build e2e

package e2e

import (
	"fmt"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

// The server's exports. The first two are mounted at /srv/NAME, and are entries of that name in the configuration.
const squashed, trusting, subdir = "squashed", "trusting", "subdir"

const nfsConfig = `{"nodePathMap": [{"node": "DEFAULT_PATH_FOR_NON_LISTED_NODES", "paths": ["/var/lib/localpath"]}],
	"storageClassConfigs": {"squashed": {"sharedFileSystemPath": "/srv/squashed"},
	"trusting": {"sharedFileSystemPath": "/srv/trusting"}}}`

// nfsLab is two guests that are clients of the first one's NFS server. The lab's other nodes mount nothing.
type nfsLab struct {
	t             *testing.T
	s             *harness.Scenario
	first, second *harness.Node
	address       string
}

func TestSoakNFS(t *testing.T) {
	needLong(t)
	s := alone(t)
	s.Slowly(func() { startNFSLab(t, s).runChapters() })
}

func startNFSLab(t *testing.T, s *harness.Scenario) nfsLab {
	guest := harness.NodeConfig{Guest: true}
	l := nfsLab{t: t, s: s, first: s.NewNode(guest), second: s.NewNode(guest)}
	for _, node := range l.guests() {
		node.Boot()
	}
	l.address = l.first.ServeNFS(squashed+":root_squash", trusting+":no_root_squash", subdir+":root_squash")
	for _, node := range l.guests() {
		node.InstallNFSClient()
		node.WaitDriver() // so the mounts must reach a driver that already runs
		for _, export := range []string{squashed, trusting} {
			node.Run(`mkdir "/srv/$2" && mount -t nfs -o hard "$1:/$2" "/srv/$2"`, l.address, export)
		}
	}
	s.Cleanup(func() { kubectl(s, "-n", harness.DriverNamespace, "delete", "configmap", "localpath-config") })
	setConfig(s, nfsConfig)
	return l
}

func (l nfsLab) runChapters() {
	for _, chapter := range []struct {
		name string
		run  func(nfsLab)
	}{
		{"root_squash", func(l nfsLab) { l.shareAClaim(squashed, "65534") }},
		{"no_root_squash", func(l nfsLab) { l.shareAClaim(trusting, "0") }},
		{"backup", nfsLab.backUpAndRestore},
		{"hang", nfsLab.outlastAHang},
		{"copy", nfsLab.copyIn},
		{"adopt", nfsLab.adoptInPlace},
		{"dead client", nfsLab.outlastAClient}, // last, since the second guest stays dead
	} {
		l.t.Run(chapter.name, func(t *testing.T) {
			s := alone(t)
			chapter.run(nfsLab{t, s, s.Borrow(l.first), s.Borrow(l.second), l.address})
		})
	}
}

func (l nfsLab) guests() []*harness.Node { return []*harness.Node{l.first, l.second} }

// admin waits long for a guest's answer.
func (l nfsLab) admin() asker { return asAdmin(l.t, l.s) }

// onServer runs a script in an export's folder, past all clients and their caches.
func (l nfsLab) onServer(export, script string, args ...string) string {
	l.t.Helper()
	return l.first.Run("cd "+harness.NFSFolder+"/"+export+"; "+script, args...)
}

// runOnBoth starts the pods "first" and "second", each on that guest.
func (l nfsLab) runOnBoth(options ...harness.PodOption) {
	l.t.Helper()
	l.s.CreatePod("first", append(options, harness.On(l.first))...)
	l.s.RunPod("second", append(options, harness.On(l.second))...)
	l.s.WaitRunning("first")
}

// eventuallyPrints allows for the time that a client keeps what it knows of a file.
func (l nfsLab) eventuallyPrints(pod, script, want string) {
	l.t.Helper()
	l.s.Eventually(fmt.Sprintf("%s to print %q in pod %s", script, want, pod), func() error {
		got, err := l.s.TryExec(pod, script)
		if err == nil && got != want {
			err = fmt.Errorf("it prints %q", got)
		}
		return err
	})
}

// deleteAll deletes the pods and the claims, and waits until their PVs have gone.
func (l nfsLab) deleteAll() {
	l.t.Helper()
	kubectl(l.s, "delete", "--namespace", l.s.Namespace, "statefulsets,pods,pvc", "--all")
	l.s.Eventually("the PVs to go", func() error {
		if left := l.s.PVs(); len(left) > 0 {
			return fmt.Errorf("%s is %s", left[0].Name, left[0].Status.Phase)
		}
		return nil
	})
}

// waitShare waits until `disks` gives a node's share a state, and returns the problems that it names.
func (l nfsLab) waitShare(node *harness.Node, export, state string) (problems string) {
	l.t.Helper()
	type disk struct {
		Node, Path, State string
		Shared            bool
		Problems          []string
	}
	l.s.Eventually(fmt.Sprintf("%s to be %s on %s", export, state, node.Name), func() error {
		var disks struct{ Items []disk }
		if err := l.admin().decode(&disks, "disks"); err != nil {
			return err
		}
		i := slices.IndexFunc(disks.Items, func(d disk) bool {
			return d.Node == node.Name && d.Path == "/srv/"+export && d.Shared && d.State == state
		})
		if i < 0 {
			return fmt.Errorf("the disks are %+v", disks.Items)
		}
		problems = fmt.Sprint(disks.Items[i].Problems)
		return nil
	})
	return problems
}

// asUser runs a pod as one whom no export squashes.
func asUser(pod *corev1.Pod) {
	pod.Spec.SecurityContext = &corev1.PodSecurityContext{RunAsUser: new(int64(70)), RunAsGroup: new(int64(71))}
}

// Scripts for a folder $1: one writes what a squashed root may not read, and one lists all that a copy must keep.
const (
	writePrivateFiles = `cd "$1"; mkdir -m 700 private; echo secret >private/key; chmod 400 private/key
		ln private/key link; ln -s private/key symlink; head -c 3000000 /dev/urandom >large; sync large`
	listPrivateFiles = `cd "$1"; stat -c '%n %u:%g %a %h %Y' private private/key link large; readlink symlink
		md5sum private/key large`
)
