package engine

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/backend/builtin"
	"github.com/localpath-csi/localpath-csi/pkg/engine/catalog"
	"github.com/localpath-csi/localpath-csi/pkg/engine/task"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

const (
	pageBytes  = 4096
	maxContent = 32 * pageBytes
)

type whereabouts string

const (
	absent    whereabouts = ""
	inService whereabouts = "in service"
	inTrash   whereabouts = "in the trash"
)

// promise is what a name stands for: by the calls that were acknowledged, or as it was found.
type promise struct {
	where   whereabouts
	id      volume.ID // empty until a call has told it
	size    int64
	claim   volume.Claim
	content string

	kind           kind
	snapshot, kept bool
}

func (p promise) keptBy(found promise) bool {
	return found.where == p.where && (p.where == absent ||
		cmp.Or(p.id, found.id) == found.id && found.size == p.size && found.claim == p.claim &&
			(p.where == inTrash || found.content == p.content))
}

func (p promise) String() string {
	if p.where == absent {
		return "nothing"
	}
	return fmt.Sprintf("%q %s, of %d bytes, for claim %q, with %q", p.id, p.where, p.size, p.claim,
		strings.Fields(p.content))
}

// tenant makes calls one after another on names of its own, and remembers what they have promised.
type tenant struct {
	*rig
	prefix   string
	promises map[string]promise
	pending  *operation // not acknowledged, so it may have taken effect or not
	pages    int
}

func (r *rig) newTenant(prefix string) *tenant {
	return &tenant{rig: r, prefix: prefix, promises: map[string]promise{}}
}

var (
	errPowerIsOff    = errors.New("the power went before the answer came")
	errBrokenPromise = errors.New("a promise is broken")
)

func (t *tenant) attempt(op *operation) error {
	t.pending = op
	id, err := op.run()
	if err == nil && t.off.Load() {
		err = errPowerIsOff
	}
	if err != nil {
		return fmt.Errorf("%s %s: %w", op.verb, op.name, err)
	}
	after := op.after
	after.id = cmp.Or(after.id, id)
	if t.promises[op.name], t.pending = after, nil; after.where == absent {
		delete(t.promises, op.name)
	}
	return nil
}

// do repeats an operation until it succeeds, as Kubernetes does.
func (t *tenant) do(op *operation) {
	t.t.Helper()
	testenv.Eventually(t.t, func() error { return t.attempt(op) })
}

// passing reports whether an error comes of work in the background, or of a child of the test that has not yet closed
// its files.
func passing(err error) bool {
	return errors.Is(err, volume.ErrBusy) || errors.Is(err, unix.EBUSY) ||
		err != nil && strings.Contains(err.Error(), "still uses the image")
}

// patiently gives the first answer of a call that is not passing.
func (n *node) patiently(call func() error) (err error) {
	n.t.Helper()
	testenv.Eventually(n.t, func() error {
		if err = call(); passing(err) {
			return err
		}
		return nil
	})
	return err
}

func (n *node) endPod(id volume.ID, pod string) error {
	return n.patiently(func() error { return n.Unpublish(id, pod) })
}

func (t *tenant) retry() {
	t.t.Helper()
	if t.pending != nil {
		t.do(t.pending)
	}
}

// audit compares all that the node has under the tenant's names with its promises.
func (t *tenant) audit() error {
	found := map[string]promise{}
	for where, volumes := range map[whereabouts][]Volume{
		inService: append(t.List(), t.Snapshots()...), inTrash: t.Trash(),
	} {
		for _, v := range volumes {
			if !strings.HasPrefix(strings.TrimPrefix(v.Name, volume.SnapshotName("")), t.prefix) {
				continue
			}
			if twin, exists := found[v.Name]; exists {
				return fmt.Errorf("%s is both %s and %s", v.Name, twin.id, v.ID)
			}
			p := promise{where: where, id: v.ID, size: v.Size, claim: v.Claim}
			if where == inService {
				var err error
				if p.content, err = t.contentOf(v); err != nil {
					return fmt.Errorf("%s cannot be read: %w", v.Name, err)
				}
			}
			found[v.Name] = p
		}
	}
	for _, name := range slices.Concat(slices.Collect(maps.Keys(found)), slices.Collect(maps.Keys(t.promises))) {
		want, op := t.promises[name], t.pending
		switch {
		case want.keptBy(found[name]):
		case op == nil || op.name != name:
			return fmt.Errorf("%w: %s is %s, want %s", errBrokenPromise, name, found[name], want)
		case !op.couldLeave(want, found[name]):
			return fmt.Errorf("%w: after an unanswered %s, %s is %s, want %s or %s", errBrokenPromise, op.verb,
				name, found[name], want, op.after)
		}
	}
	return nil
}

func (n *node) podOf(id volume.ID) string { return n.target(string(id)) }

// dataOf is the file that stands for the content of a volume at its pod.
func (n *node) dataOf(id volume.ID, block bool) string {
	if block {
		return n.podOf(id)
	}
	return n.podOf(id) + "/data"
}

// contentOf reads a volume as a pod does, unless no pod may mount it. It leaves it mounted only if it was.
func (n *node) contentOf(v Volume) (content string, err error) {
	if v.Snapshot || v.State == volume.Fenced {
		read := func(_ context.Context, _ Volume, from tree.Place) (err error) {
			content, err = contentAt(from)
			return err
		}
		err := n.patiently(func() error {
			return n.read(n.t.Context(), Source{ID: v.ID, Snapshot: v.Snapshot}, &task.Progress{}, read)
		})
		return content, err
	}
	pod := n.podOf(v.ID)
	if _, missing := os.Stat(pod); missing != nil {
		defer func() { err = errors.Join(err, n.endPod(v.ID, pod)) }()
	}
	if err := n.patiently(func() error {
		return n.Publish(PublishRequest{ID: v.ID, Target: pod, Block: v.Block})
	}); err != nil {
		return "", err
	}
	if has, err := capacityAt(v, pod); err != nil || has < v.Size {
		return "", errors.Join(err, fmt.Errorf("it has %d of its %d bytes", has, v.Size))
	}
	return readContent(n.dataOf(v.ID, v.Block))
}

// capacityAt is the size that a pod sees, for the kinds that show theirs exactly.
func capacityAt(v Volume, pod string) (int64, error) {
	if v.FSType == "xfs" {
		space, err := linux.SpaceAt(pod)
		return space.Total, err
	}
	if !v.Block {
		return v.Size, nil
	}
	device, err := os.Open(pod)
	if err != nil {
		return 0, err
	}
	defer device.Close()
	return device.Seek(0, io.SeekEnd)
}

func contentAt(from tree.Place) (string, error) {
	return readContent(linux.ProcPath(from.Dir.Fd()) + "/" + cmp.Or(from.Name, "data"))
}

func readContent(name string) (string, error) {
	file, err := os.Open(name)
	if err != nil {
		return "", linux.IgnoreMissing(err)
	}
	defer file.Close()
	content, err := io.ReadAll(io.LimitReader(file, maxContent))
	return string(bytes.TrimRight(content, "\x00")), err
}

// writeDurably does what a database does for a commit.
func writeDurably(dir, name, text string, offset int) error {
	file, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE, 0o644)
	if err != nil {
		return err
	}
	defer file.Close()
	if _, err = file.WriteAt([]byte(text), int64(offset)); err != nil {
		return err
	}
	if err := file.Sync(); err != nil || dir == name {
		return err
	}
	return syncDirectory(dir)
}

func syncDirectory(name string) error {
	dir, err := os.OpenFile(name, unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	defer dir.Close()
	return dir.Sync()
}

// wantNoLeaks unmounts the volumes, and waits until the node holds nothing but what it lists.
func (n *node) wantNoLeaks() {
	n.t.Helper()
	for _, v := range n.List() {
		testenv.Must(n.t, n.endPod(v.ID, n.podOf(v.ID)))
	}
	testenv.Eventually(n.t, n.leaks)
}

func (n *node) leaks() error {
	var records, snapshots, trash []string
	var reserved int64
	for _, v := range append(n.List(), n.Snapshots()...) {
		records, reserved = append(records, v.ID.Key()+".json"), reserved+builtin.All().Footprint(v.Volume, v.Size)
		if v.Snapshot {
			snapshots = append(snapshots, string(v.ID))
		}
	}
	for _, v := range n.Trash() {
		trash = append(trash, string(v.ID), string(v.ID)+".json")
	}
	holds := func(folder string, names []string) error {
		return testenv.Holds(n.disk+"/.localpath/"+folder, slices.Sorted(slices.Values(names))...)
	}
	strays, err := n.StrayPaths()
	err = errors.Join(err, holds("volumes", records), holds("snapshots", snapshots), holds("trash", trash),
		holds("tmp", nil), testenv.NoLoops(n.t, n.disk))
	mounts, d := testenv.MountsBelow(n.t, n.base), n.Disks()[0]
	if len(strays)+len(mounts)+len(d.Damage)+d.Purges > 0 || d.Offline != nil || d.Reserved != reserved {
		err = errors.Join(err, fmt.Errorf("strays %q, mounts %q and %+v, which should reserve %d", strays, mounts,
			d, reserved))
	}
	for s := range n.pool.Stores {
		for _, e := range s.Entries() {
			if e.Granted != 0 || e.GrowingTo != 0 || e.Readers != 0 {
				err = errors.Join(err, fmt.Errorf("%s is still held: %+v", e.Volume.ID, e))
			}
		}
		if promised := s.Reservation(); len(records) == 0 && promised != (catalog.Reservation{}) {
			err = errors.Join(err, fmt.Errorf("an empty disk has promised %+v", promised))
		}
	}
	return err
}

// leave takes back what is in the trash, to see that it is whole, and then gives up every name.
func (t *tenant) leave() {
	t.t.Helper()
	restored := false
	for name, p := range t.promises {
		if p.where == inTrash {
			t.do(t.restoring(name))
			restored = true
		}
	}
	if restored {
		testenv.Must(t.t, t.audit())
	}
	for name, p := range t.promises {
		if t.do(t.deleting(name)); p.kept {
			t.do(t.purging(name))
		}
	}
}
