package engine

import (
	"encoding/json"
	"errors"
	"flag"
	"os"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

var keepDisk = flag.String("keep-disk", "", "write a disk under this name into "+keptDisks)

// stalls stops the work on single volumes as a crash would, while the engine goes on with the others.
type stalls struct {
	mu sync.Mutex
	at map[string]*stall // by the volume's name
}

type stall struct {
	op    string
	count int // of the steps with that op which are still to come, with the one that fails
}

func (s *stalls) set(name, op string, count int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.at[name] = &stall{op, count}
}

func (s *stalls) hook(op, path string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for name, at := range s.at {
		if !strings.HasSuffix(strings.TrimSuffix(path, ".json"), name) {
			continue
		}
		if at.op == op {
			at.count--
		}
		if at.count <= 0 {
			return unix.EIO
		}
	}
	return nil
}

// diskWriter makes volumes, and notes what a later driver must find of them.
type diskWriter struct {
	*node
	stalls stalls
	want   map[string]keptVolume
}

// Without -keep-disk the result is thrown away, so that this is known to work when a release needs it.
func TestADiskCanBeKept(t *testing.T) {
	testenv.NeedRoot(t)
	root := testenv.NewFilesystemInMemory(t, "xfs", 1<<30).Path // whose reflinks keep an image's snapshot an image
	w := &diskWriter{node: newHost(t, root), stalls: stalls{at: map[string]*stall{}}, want: map[string]keptVolume{}}
	w.options.hook = w.stalls.hook
	w.restart()
	testenv.Must(t, w.SetMembership("first"))
	w.writeSettled()
	w.writeMoving()
	w.writeInterrupted()
	w.stop()

	to := testenv.TempDir(t) + "/disk"
	if *keepDisk != "" {
		to = keptDisks + *keepDisk
	}
	if _, err := os.Stat(to + ".json"); err == nil {
		t.Fatalf("%s is kept for good: give a new name", to)
	}
	testenv.Run(t, "tar", "-czf", to+".tar.gz", "--sparse", "--numeric-owner", "--sort=name", "-C", root, ".")
	if packed := testenv.Run(t, "gzip", "-dc", to+".tar.gz"); strings.Contains(packed, root) ||
		strings.Contains(packed, w.base) {
		t.Fatal("the disk holds a path of this machine")
	}
	text, err := json.MarshalIndent(w.want, "", "  ")
	testenv.Must(t, errors.Join(err, os.WriteFile(to+".json", append(text, '\n'), 0o644)))

	w.options.hook = nil
	w.restart()
	w.wantFates(w.want)
}

func (w *diskWriter) note(v Volume, fate, content string) Volume {
	w.want[v.Name] = keptVolume{Fate: fate, Facts: factsOf(v), Content: content}
	return v
}

func (w *diskWriter) ready(v Volume, err error) Volume {
	w.t.Helper()
	testenv.Must(w.t, err)
	return w.note(v, "ready", "")
}

func claimed(name string, more ...string) []string {
	return append(more, "csi.storage.k8s.io/pvc/namespace", "shop", "csi.storage.k8s.io/pvc/name", name)
}

// filled makes a volume that holds its name. It mounts none: ext4 would note where.
func (w *diskWriter) filled(name string, k kind, parameters ...string) Volume {
	w.t.Helper()
	k.parameters = claimed(name, append(parameters, k.parameters...)...)
	v, err := w.Fill(w.t.Context(), w.requestFor(name, fresh(k, false)), filling(name))
	testenv.Must(w.t, err)
	testenv.Must(w.t, w.ClearNew(v.ID))
	return w.note(v, "ready", name)
}

func (w *diskWriter) writeSettled() {
	w.ready(w.tryCreate("unconfirmed", mebibyte, claimed("unconfirmed")...))
	w.filled("patterned", softKind, "pathPattern", "{{ .PVC.Namespace }}/{{ .PVC.Name }}/data", "mode", "2770",
		"uid", "999", "gid", "999")
	plain := w.filled("plain", softKind)
	testenv.Must(w.t, w.Bind(plain.ID, plain.Claim, &volume.Binding{
		Class: "localpath", AccessModes: []string{"ReadWriteOnce"}, MountOptions: []string{"noatime"},
		Labels: map[string]string{"app": "db"}, Ephemeral: true,
	}))
	w.note(w.ready(w.Get(plain.ID)), "ready", "plain")
	w.note(w.ready(w.tryCopy("clone", plain, 0)), "ready", "plain")
	for _, v := range []Volume{plain, w.filled("image", ext4Kind), w.filled("raw", rawKind)} {
		w.note(w.snapshotOf(v, v.Name), "ready", v.Name)
	}

	a := AdoptRequest{
		Name: "adopted", Claim: volume.Claim{Namespace: "shop", Name: "old"}, Size: mebibyte, MixedAccess: true,
		Bases: []string{keptTheirs},
	}
	a.Path = keptTheirs + "/adopted_shop_old"
	testenv.Write(w.t, w.options.HostRoot+a.Path+"/data", "adopted")
	w.note(w.ready(w.Adopt(a)), "ready", "adopted")

	trashed := w.filled("trashed", softKind, "keepDeletedFor", "36500d")
	testenv.Must(w.t, w.Delete(w.note(trashed, string(inTrash), "trashed").ID))
}

func (w *diskWriter) writeMoving() {
	testenv.Must(w.t, w.Fence(w.note(w.filled("fenced", softKind), "fenced", "fenced").ID))
	from := startApart(w.t)
	source := from.create("arrived")
	arriving := w.note(w.ready(w.expect(source)), "arrived", "arrived")
	testenv.Must(w.t, errors.Join(from.Fence(source.ID), transfer(w.t.Context(), from, w.node, source, arriving, nil)))
	w.note(w.ready(w.expect(from.create("incoming"))), "incoming", "")
}

func (w *diskWriter) writeInterrupted() {
	records := w.options.HostRoot + keptDisk + "/.localpath/"
	stopped := func(name, record string, state volume.State, fate string) {
		w.t.Helper()
		if text, err := os.ReadFile(records + record + ".json"); !strings.HasPrefix(string(text),
			`{ "state": "`+string(state)) {
			w.t.Fatalf("%s did not stop as %s: %s, %v", name, state, text, err)
		}
		if fate == gone {
			w.want[name] = keptVolume{Fate: gone, Facts: []string{"stopped as " + string(state)}}
		}
	}
	// The first move of a creation is its record's, and the second its data's.
	w.stalls.set("half-made", "move", 2)
	_, _ = w.tryCreate("half-made", mebibyte)
	stopped("half-made", "volumes/half-made", volume.Creating, gone)

	w.stalls.set("half-placed", "write", 3)
	_, _ = w.Fill(w.t.Context(), w.request("half-placed", mebibyte), filling("half-placed"))
	stopped("half-placed", "volumes/half-placed", volume.Placing, gone)

	for name, keep := range map[string]string{"half-deleted": "false", "half-trashed": "true"} {
		v := w.note(w.filled(name, softKind, at(name, "archiveOnDelete", keep)...), string(inTrash), name)
		w.stalls.set(name, "move", 1)
		_ = w.Delete(v.ID)
		stopped(name, "volumes/"+name, volume.Deleting, map[string]string{"false": gone}[keep])
	}

	v := w.filled("half-purged", softKind, "archiveOnDelete", "true")
	w.stalls.set(v.Name, "remove", 1)
	testenv.Must(w.t, errors.Join(w.Delete(v.ID), w.Purge(v.ID)))
	stopped(v.Name, "trash/"+string(v.ID), volume.Purging, gone)
}
