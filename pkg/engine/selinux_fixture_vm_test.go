//go:build vm

package engine

import (
	"context"
	_ "embed"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/selinux"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

//go:embed testdata/containers.cil
var containerPolicy string

// enforce loads a policy, which lasts until the guest ends. It leaves any other machine alone.
func enforce(t *testing.T) {
	root, err := mountinfo.GetMounts(mountinfo.SingleEntryFilter("/"))
	if testenv.Must(t, err); len(root) == 0 || root[0].FSType != "9p" || root[0].Source != "host" ||
		!selinux.Enabled() {
		testenv.Missing(t, "needs tests/lab/vm with VM_KERNEL_ARGS=security=selinux")
	}
	testenv.NeedProgram(t, "secilc")
	dir := testenv.TempDir(t)
	testenv.Must(t, os.Mkdir(dir+"/fs", 0o700))
	testenv.Must(t, unix.Mount("selinuxfs", dir+"/fs", "selinuxfs", 0, ""))
	if state, _ := os.ReadFile(dir + "/fs/enforce"); string(state) == "1" {
		return
	}
	testenv.Write(t, dir+"/policy.cil", containerPolicy)
	testenv.Run(t, "secilc", "-o", dir+"/policy", "-f", dir+"/contexts", dir+"/policy.cil")
	policy, err := os.ReadFile(dir + "/policy")
	testenv.Must(t, err)
	testenv.Must(t, os.WriteFile(dir+"/fs/load", policy, 0))
	testenv.Must(t, os.WriteFile(dir+"/fs/enforce", []byte("1"), 0))
}

// podCluster has the levels that pods set in their specs, and hears the events on claims.
type podCluster struct {
	Cluster
	mu     sync.Mutex
	levels map[string]string
	events map[volume.ID]string
	// So many of the next questions about levels fail.
	outage int
}

func (c *podCluster) PodLevels(context.Context) (map[string]string, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.outage > 0 {
		c.outage--
		return nil, context.DeadlineExceeded
	}
	return maps.Clone(c.levels), nil
}

func (c *podCluster) WarnClaim(_ context.Context, v *volume.Volume, reason, _ string) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.events[v.ID] = reason
	return nil
}

func (c *podCluster) event(v Volume) string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.events[v.ID]
}

// confinedNode does with labels what a kubelet and its runtime do.
type confinedNode struct {
	*node
	cluster *podCluster
	pods    int
}

func startConfined(t *testing.T) *confinedNode {
	enforce(t)
	n := &confinedNode{
		node:    newNode(t, testenv.NewFilesystem(t, "xfs", 512*mebibyte, "prjquota").Path+"/disk"),
		cluster: &podCluster{levels: map[string]string{}, events: map[volume.ID]string{}},
	}
	n.options.Cluster = n.cluster
	n.restart()
	testenv.Write(t, n.target("pods/bystander/etc-hosts"), "")
	n.runtimeRelabel(n.target("pods/bystander/etc-hosts"), "s0:c0,c5")
	return n
}

func (n *confinedNode) runtimeRelabel(root, level string) {
	testenv.Must(n.t, filepath.WalkDir(root, func(path string, _ fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		return unix.Lsetxattr(path, "security.selinux", []byte("system_u:object_r:container_file_t:"+level), 0)
	}))
}

type podSpec struct {
	level    string
	explicit bool // or else the runtime drew the level
	readOnly bool
	subPath  string
}

type confinedPod struct {
	podSpec
	node               *confinedNode
	dir, target, mount string
}

// publish stops short of the pod's first container.
func (n *confinedNode) publish(v Volume, spec podSpec) *confinedPod {
	n.pods++
	uid := fmt.Sprint("pod", n.pods)
	p := &confinedPod{podSpec: spec, node: n, dir: n.target("pods/" + uid)}
	p.target = p.dir + "/volumes/kubernetes.io~csi/pv/mount"
	p.mount = p.target
	if spec.explicit {
		n.cluster.mu.Lock()
		n.cluster.levels[uid] = spec.level
		n.cluster.mu.Unlock()
	}
	publication := PublishRequest{ID: v.ID, Target: p.target}
	if spec.readOnly {
		publication.Flags = volume.ReadOnly
	}
	testenv.Must(n.t, os.MkdirAll(filepath.Dir(p.target), 0o750))
	testenv.Must(n.t, n.patiently(func() error { return n.Publish(publication) }))
	if spec.subPath != "" {
		p.mount = p.dir + "/volume-subpaths/pv/app/0"
		testenv.Must(n.t, os.MkdirAll(p.mount, 0o750))
		testenv.Must(n.t, unix.Mount(p.target+"/"+spec.subPath, p.mount, "", unix.MS_BIND, ""))
	}
	return p
}

func (p *confinedPod) startContainer() *confinedPod {
	if !p.readOnly {
		p.node.runtimeRelabel(p.mount, p.level)
	}
	testenv.Write(p.node.t, p.dir+"/etc-hosts", "")
	p.node.runtimeRelabel(p.dir+"/etc-hosts", p.level)
	return p
}

func (n *confinedNode) run(v Volume, spec podSpec) *confinedPod {
	return n.publish(v, spec).startContainer()
}

// shell runs a script of builtins in the volume, as a container of the pod.
func (p *confinedPod) shell(script string) error {
	const confine = `printf system_u:system_r:container_t:$0 >/proc/self/attr/current; `
	command := exec.Command("/bin/sh", "-ec", confine+script, p.level)
	command.Dir = p.mount
	if output, err := command.CombinedOutput(); err != nil {
		return fmt.Errorf("level %s: %w: %s", p.level, err, output)
	}
	return nil
}

func (p *confinedPod) read() error  { return p.shell(`read -r line <sub/data; [ "$line" = kept ]`) }
func (p *confinedPod) write() error { return p.shell(`echo kept >sub/data`) }

func wantDenied(t *testing.T, err error) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), "Permission denied") {
		t.Fatalf("got %v, want SELinux to deny it", err)
	}
}

// stranger is a container of another level that has got at the pod's mount.
func (p *confinedPod) stranger() *confinedPod {
	return &confinedPod{podSpec: podSpec{level: "s0:c0,c5"}, mount: p.mount}
}

func (n *confinedNode) filled(name string, parameters ...string) Volume {
	v, err := n.tryCreate(name, 16*mebibyte, parameters...)
	testenv.Must(n.t, err)
	target := n.mount(v, name)
	testenv.Write(n.t, target+"/sub/data", "kept\n")
	testenv.Write(n.t, target+"/sub/sub/data", "kept\n")
	n.runtimeRelabel(target, "s0:c0,c2") // by a pod that is gone
	testenv.Must(n.t, n.Unpublish(v.ID, target))
	return v
}
