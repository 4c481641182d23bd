package shared

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/config"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/host/pause"
	"github.com/localpath-csi/localpath-csi/pkg/nodestate"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

const sharePath = "/mnt/share"

type settings = map[string]string

// cluster is a Cluster whose nodes have folders of this machine as their roots.
type cluster struct {
	t           *testing.T
	id, export  string
	alone       atomic.Bool
	gone        sync.Map
	annotations settings
}

func newCluster(t *testing.T) *cluster {
	testenv.NeedRoot(t)
	t.Parallel()
	return &cluster{t: t, id: "first", export: testenv.TempDir(t)}
}

// beside is another cluster on the same export.
func (c *cluster) beside() *cluster { return &cluster{t: c.t, id: "second", export: c.export} }

func (c *cluster) ID(context.Context) (string, error)       { return c.id, nil }
func (c *cluster) IsOnlyNode(context.Context) (bool, error) { return c.alone.Load(), nil }

func (c *cluster) Claim(context.Context, volume.Claim) (volume.ClaimDetails, error) {
	return volume.ClaimDetails{Annotations: c.annotations}, nil
}

func (c *cluster) SharedOwner(context.Context, string, *volume.Volume) (string, error) {
	return "", nil
}

func (c *cluster) IsGone(_ context.Context, node string) (bool, error) {
	_, gone := c.gone.Load(node)
	return gone, nil
}

type node struct {
	*Volumes
	*cluster
	name, root string
	stop       func()
	hang       sync.RWMutex // while it is locked, each change that the node makes on the share waits
	targets    int
}

// unmounted gives a node that has the share's folder, and nothing mounted there.
func (c *cluster) unmounted(name string) *node {
	n := &node{cluster: c, name: name, root: testenv.TempDir(c.t)}
	testenv.Must(c.t, os.MkdirAll(n.root+sharePath, 0o755))
	return n
}

func (n *node) mount() *node {
	testenv.Must(n.t, unix.Mount(n.export, n.root+sharePath, "", unix.MS_BIND, ""))
	testenv.Must(n.t, unix.Mount("", n.root+sharePath, "", unix.MS_PRIVATE, ""))
	return n
}

func (n *node) start() *node {
	t, stateDir := n.t, n.root+"/state"
	host, err := linux.OpenDir(n.root, func(_, path string) error {
		if strings.HasPrefix(path, sharePath) {
			n.hang.RLock()
			defer n.hang.RUnlock()
		}
		return nil
	})
	testenv.Must(t, err)
	state, err := nodestate.Open(stateDir, nil)
	testenv.Must(t, err)
	pauser, err := pause.Open(host, stateDir)
	testenv.Must(t, err)
	c, _, err := config.Parse(fmt.Appendf(nil, `{"sharedFileSystemPath": %q, "memoryDisks": [%[1]q]}`, sharePath))
	testenv.Must(t, err)
	v, err := Open(Options{
		Node: engine.Node{Host: host, State: state, Pauser: pauser}, Name: n.name, StateDir: stateDir, Config: c,
		Cluster: n.cluster, Beat: 100 * time.Millisecond, HungAfter: n.hungAfter(),
		Command: func(args ...string) string { return strings.Join(args, " ") },
	})
	testenv.Must(t, err)
	n.Volumes, n.stop = v, sync.OnceFunc(func() {
		v.Close()
		v.background.Wait()
		pauser.Close()
		state.Close()
		host.Close()
	})
	t.Cleanup(n.stop)
	return n
}

// A busy machine must not pass for a hung server, except where that is tested.
func (n *node) hungAfter() time.Duration {
	if strings.Contains(n.t.Name(), "Hangs") {
		return 2 * time.Second
	}
	return time.Minute
}

// nodes starts these, and waits until they have the share online.
func (c *cluster) nodes(names ...string) (nodes []*node) {
	for _, name := range names {
		nodes = append(nodes, c.unmounted(name).mount().start())
	}
	for _, n := range nodes {
		n.wait("")
	}
	return nodes
}

func (c *cluster) pair() (a, b *node) {
	nodes := c.nodes("a", "b")
	return nodes[0], nodes[1]
}

// wait waits until the share is online, or is offline with these words.
func (n *node) wait(words string) {
	n.t.Helper()
	testenv.Eventually(n.t, func() error {
		if problem := n.at(sharePath).now().problem; words == "" || problem == nil {
			return errors.Join(problem, map[bool]error{true: errors.New("it is online")}[words != ""])
		} else if !strings.Contains(problem.Error(), words) {
			return problem
		}
		return nil
	})
}

// waitLiving waits until the node takes exactly these of a cluster for alive.
func (n *node) waitLiving(of *cluster, names ...string) {
	n.t.Helper()
	testenv.Eventually(n.t, func() error {
		if got := n.at(sharePath).now().members.living(digest(of.id)); fmt.Sprint(got) != fmt.Sprint(names) {
			return fmt.Errorf("%v are alive", got)
		}
		return nil
	})
}

func (n *node) request(name string, parameters settings) engine.Request {
	class, err := volume.ParseClass(parameters)
	testenv.Must(n.t, err)
	claim, _, _ := strings.Cut(name, ".")
	class.Claim = volume.Claim{Namespace: "shop", Name: claim}
	return engine.Request{Name: name, Size: engine.SizeRange{Required: 1 << 20}, Class: class}
}

func (n *node) tryCreate(request engine.Request) (engine.Volume, error) {
	class, err := n.ClassOf(n.t.Context(), request)
	if err != nil {
		return engine.Volume{}, err
	}
	return class.Create(n.t.Context(), request)
}

// create makes a volume whose file holds its name. Its claim is the name up to a dot.
func (n *node) create(name string, parameters settings) engine.Volume {
	n.t.Helper()
	v, err := n.tryCreate(n.request(name, parameters))
	testenv.Must(n.t, err)
	testenv.Write(n.t, n.file(v), name)
	return v
}

func (c *cluster) file(v engine.Volume) string { return c.export + "/" + v.Path + "/file" }

func (n *node) tryPublish(p engine.PublishRequest) (target string, _ error) {
	n.targets++
	p.Target = fmt.Sprint(n.root, "/target", n.targets)
	return p.Target, n.Publish(p)
}

func (n *node) publish(v engine.Volume) string {
	n.t.Helper()
	target, err := n.tryPublish(engine.PublishRequest{ID: v.ID})
	testenv.Must(n.t, err)
	return target
}

// waitEmpty waits until the share holds no trace of a volume.
func (c *cluster) waitEmpty() {
	c.t.Helper()
	testenv.Eventually(c.t, func() (err error) {
		for _, folder := range []string{"volumes", "paths", "mounts", "new", "aside", "drafts", "erasing", "work"} {
			err = errors.Join(err, testenv.Holds(c.export+"/.localpath/shared/"+folder))
		}
		return errors.Join(err, testenv.Holds(c.export, ".localpath"))
	})
}

func wantError(t *testing.T, err error, kind volume.Kind, words string) {
	t.Helper()
	if !errors.Is(err, kind) || !strings.Contains(err.Error(), words) {
		t.Fatalf("got %v, want %q with %q", err, kind, words)
	}
}
