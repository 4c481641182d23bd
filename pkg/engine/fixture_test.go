package engine

import (
	"cmp"
	"errors"
	"flag"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"go.uber.org/goleak"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/backend/builtin"
	"github.com/localpath-csi/localpath-csi/pkg/config"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func TestMain(m *testing.M) {
	if dir := os.Getenv(counterVariable); dir != "" {
		countForever(dir)
		return
	}
	flags := flag.NewFlagSet("klog", flag.PanicOnError)
	klog.InitFlags(flags)
	_ = flags.Parse([]string{"-logtostderr=false", "-stderrthreshold=FATAL"})
	klog.SetOutput(io.Discard)
	testenv.SeedProperties(10)
	goleak.VerifyTestMain(m)
}

// node is an engine over real folders that a test can stop and start.
type node struct {
	*Engine
	t       *testing.T
	base    string
	disk    string
	options Options
	disks   []string // unless options has a Config
}

// anyRoom is for disks on this machine's own filesystem, which may be nearly full.
var anyRoom = new(int64(0))

// newNode prepares a node with these disks, or with one of its own. It does not start it.
func newNode(t *testing.T, disks ...string) *node {
	base := testenv.TempDir(t)
	var keepFree *int64
	if len(disks) == 0 {
		disks, keepFree = []string{base + "/disk"}, anyRoom
	}
	n := &node{t: t, base: base, disk: disks[0], disks: disks, options: Options{
		Node: "node1", Backends: builtin.All(), StateDir: base + "/state", KeepFreePercent: keepFree,
		Command: func(args ...string) string { return "localpath-csi " + strings.Join(args, " ") },
	}}
	if testenv.InMemory(t, base) {
		n.options.StateDirIsDefault, n.options.MemoryDisks = true, disks
	}
	t.Cleanup(n.stop)
	return n
}

func startNode(t *testing.T, disks ...string) *node {
	n := newNode(t, disks...)
	n.restart()
	return n
}

func (n *node) stop() {
	if n.Engine != nil {
		n.Close()
		n.Engine = nil
	}
}

func (n *node) restart() {
	n.t.Helper()
	testenv.Must(n.t, n.tryRestart())
}

func (n *node) tryRestart() error {
	n.stop()
	options := n.options
	everywhere, err := config.Everywhere(n.disks)
	testenv.Must(n.t, err)
	options.Config = cmp.Or(options.Config, everywhere)
	n.Engine, err = Open(options)
	return err
}

func (n *node) request(name string, size int64, parameters ...string) Request {
	n.t.Helper()
	byName := map[string]string{}
	for i := 0; i < len(parameters); i += 2 {
		byName[parameters[i]] = parameters[i+1]
	}
	class, err := volume.ParseClass(byName)
	testenv.Must(n.t, err)
	return Request{Name: name, Size: SizeRange{Required: size}, Class: class}
}

func (n *node) tryCreate(name string, size int64, parameters ...string) (Volume, error) {
	n.t.Helper()
	return n.Create(n.t.Context(), n.request(name, size, parameters...))
}

// create makes a soft volume that holds its own name in a file called "data".
func (n *node) create(name string, parameters ...string) Volume {
	n.t.Helper()
	v, err := n.tryCreate(name, 1<<20, parameters...)
	testenv.Must(n.t, err)
	testenv.Write(n.t, v.HostPath()+"/data", name)
	return v
}

func (n *node) wantIntact(v Volume) {
	n.t.Helper()
	_, err := n.Get(v.ID)
	testenv.Must(n.t, err)
	testenv.WantFile(n.t, v.HostPath()+"/data", v.Name)
}

func (n *node) record(name string) string { return n.disk + "/.localpath/volumes/" + name + ".json" }

func (n *node) editRecord(name, old, replacement string) {
	n.t.Helper()
	record, err := os.ReadFile(n.record(name))
	if err != nil || !strings.Contains(string(record), old) {
		n.t.Fatalf("no %q in %s: %v", old, record, err)
	}
	testenv.Write(n.t, n.record(name), strings.Replace(string(record), old, replacement, 1))
}

// wantOnly waits until the disk holds these volumes and no trace of another.
func (n *node) wantOnly(names ...string) {
	n.t.Helper()
	var records []string
	for _, name := range names {
		records = append(records, name+".json")
	}
	meta := n.disk + "/.localpath/"
	testenv.Eventually(n.t, func() error {
		return errors.Join(testenv.Holds(n.disk, append([]string{".localpath"}, names...)...),
			testenv.Holds(meta+"volumes", records...), testenv.Holds(meta+"tmp"), testenv.Holds(meta+"trash"),
			testenv.Holds(meta+"snapshots"))
	})
}

func (n *node) target(name string) string { return filepath.Join(n.base, name) }

func (n *node) mount(v Volume, name string) string {
	n.t.Helper()
	testenv.NeedRoot(n.t)
	testenv.Must(n.t, n.Publish(PublishRequest{ID: v.ID, Target: n.target(name)}))
	return n.target(name)
}

func wantError(t *testing.T, err error, kind volume.Kind, phrases ...string) {
	t.Helper()
	if !errors.Is(err, kind) {
		t.Fatalf("got %v, want an error of kind %q", err, kind)
	}
	for _, phrase := range phrases {
		if !strings.Contains(err.Error(), phrase) {
			t.Fatalf("the error does not say %q: %v", phrase, err)
		}
	}
}
