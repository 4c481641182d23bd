package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// kind is a way to keep a volume.
type kind struct {
	name       string
	size, step int64 // at first, and of a growth
	block      bool
	parameters []string
}

var (
	softKind   = kind{name: "soft", size: mebibyte, step: mebibyte}
	nestedKind = kind{name: "nested", size: mebibyte, step: mebibyte, parameters: at("shared/parents/{{ .PVName }}")}
	rawKind    = kind{name: "raw", size: mebibyte, step: 2 * mebibyte, block: true}
	// more takes CAP_SYS_RESOURCE
	ext4Kind = kind{name: "ext4-image", size: 8 * mebibyte, step: tinyGrowth, parameters: hard}
	xfsKind  = kind{name: "xfs-image", size: 240 * mebibyte, step: 16 * mebibyte, parameters: hardXFS}
)

// operation changes what one name stands for. It can be run again after any failure.
type operation struct {
	verb, name string
	after      promise
	run        func() (volume.ID, error)
}

// couldLeave reports whether the operation may have turned before into found without an answer.
func (op *operation) couldLeave(before, found promise) bool {
	switch {
	case op.verb == "write" && strings.HasPrefix(found.content, before.content):
		found.content = before.content // the rest may be torn
		return before.keptBy(found)
	case found.where == absent && (before.where == inTrash || op.after.where == inTrash):
		return true // between the trash and its path: the retry has to find it
	}
	return op.after.keptBy(found)
}

func (n *node) requestFor(name string, p promise) Request {
	parameters := p.kind.parameters
	if p.kept {
		parameters = slices.Concat(parameters, []string{"archiveOnDelete", "true"})
	}
	request := n.request(name, p.size, parameters...)
	request.Class, _ = request.Class.WithAccess(p.kind.block, "")
	return request
}

func idOf(v Volume, err error) (volume.ID, error) {
	if err != nil {
		return "", err
	}
	return v.ID, nil
}

func fresh(k kind, kept bool) promise {
	return promise{where: inService, size: k.size, kind: k, kept: kept}
}

// newPage gives content that no other write has.
func (t *tenant) newPage() string {
	t.pages++
	return fmt.Sprintf("%-*s", pageBytes, fmt.Sprint(t.prefix, "page", t.pages))
}

// changing makes an operation on a name that exists.
func (t *tenant) changing(verb, name string, change func(*promise), run func(promise) error) *operation {
	before, after := t.promises[name], t.promises[name]
	change(&after)
	return &operation{verb, name, after, func() (volume.ID, error) { return "", run(before) }}
}

func (t *tenant) creating(name string, p promise) *operation {
	return &operation{"create", name, p, func() (volume.ID, error) {
		return idOf(t.Create(t.t.Context(), t.requestFor(name, p)))
	}}
}

// copying clones a volume, or restores a snapshot.
func (t *tenant) copying(name, from string) *operation {
	source := t.promises[from]
	p := promise{where: inService, size: source.size, content: source.content, kind: source.kind}
	request := t.requestFor(name, p)
	request.Source = Source{ID: source.id, Snapshot: source.snapshot}
	return &operation{"copy", name, p, func() (volume.ID, error) { return idOf(t.Create(t.t.Context(), request)) }}
}

func (t *tenant) snapshotting(name, from string) *operation {
	source, p := t.promises[from], t.promises[from]
	p.id, p.snapshot, p.kept = "", true, false
	return &operation{"snapshot", volume.SnapshotName(name), p, func() (volume.ID, error) {
		return idOf(t.CreateSnapshot(t.t.Context(), name, source.id, volume.SnapshotClass{}))
	}}
}

func (t *tenant) importing(name string, p promise) *operation {
	p.content = t.newPage()
	return &operation{"import", name, p, func() (volume.ID, error) {
		for _, v := range t.List() {
			if v.Name == name { // an import is never resumed: what an unanswered one has made is abandoned
				if err := t.Delete(v.ID); err != nil {
					return "", err
				}
			}
		}
		return idOf(t.Fill(t.t.Context(), t.requestFor(name, p), filling(p.content)))
	}}
}

// filling does not sync, which is the engine's job.
func filling(content string) func(context.Context, tree.Place, func(int64, bool) error) error {
	return func(_ context.Context, to tree.Place, reserve func(int64, bool) error) error {
		file, err := to.Dir.Open(cmp.Or(to.Name, "data"), os.O_WRONLY|os.O_CREATE)
		if err != nil {
			return err
		}
		defer file.Close()
		_, err = file.WriteString(content)
		return errors.Join(err, reserve(pageBytes, false))
	}
}

func (t *tenant) adopting(name string) *operation {
	p, made := fresh(softKind, false), false
	p.content = t.newPage()
	a := AdoptRequest{Name: name, Size: p.size, Path: t.disk + "/theirs-" + name}
	return &operation{"adopt", name, p, func() (volume.ID, error) {
		if !made {
			if err := cmp.Or(os.MkdirAll(a.Path, 0o755), writeDurably(a.Path, a.Path+"/data", p.content, 0),
				syncDirectory(t.disk)); err != nil {
				return "", err
			}
			made = !t.off.Load()
		}
		return idOf(t.Adopt(a))
	}}
}

// movingIn erases the source as soon as its copy has arrived, which is the earliest that a move could.
func (t *tenant) movingIn(name string, p promise) *operation {
	p.content = t.newPage()
	var source Volume
	var arrived volume.ID
	return &operation{"move in", name, p, func() (_ volume.ID, err error) {
		if source.Volume == nil {
			if source, err = t.peer.offerToMove(name, p); err != nil {
				return "", err
			}
		}
		if arrived == "" {
			arriving, err := t.expect(source)
			if err == nil {
				err = transfer(t.t.Context(), t.peer, t.node, source, arriving, nil)
			}
			if err != nil || t.off.Load() {
				return "", cmp.Or(err, errPowerIsOff)
			}
			arrived = arriving.ID
		}
		return arrived, cmp.Or(t.peer.DeleteFenced(source.ID), t.Activate(arrived))
	}}
}

func (n *node) offerToMove(name string, p promise) (Volume, error) {
	v, err := n.Create(n.t.Context(), n.requestFor(name, p))
	if err != nil {
		return Volume{}, err
	}
	p.id = v.ID
	if err := cmp.Or(n.writeAt(p, p.content, 0), n.endPod(v.ID, n.podOf(v.ID)), n.Fence(v.ID)); err != nil {
		return Volume{}, err
	}
	return v, nil
}

func (t *tenant) movingOut(name string) *operation {
	fenced := false
	return t.changing("move out", name, func(p *promise) { p.where = absent }, func(p promise) error {
		if !fenced {
			if err := t.Unpublish(p.id, t.podOf(p.id)); err != nil {
				return err
			}
			if err := t.Fence(p.id); err != nil || t.off.Load() {
				return cmp.Or(err, errPowerIsOff)
			}
			fenced = true
		}
		return t.DeleteFenced(p.id) // which refuses if the fence has come undone
	})
}

func (n *node) publishFor(p promise) error {
	return n.Publish(PublishRequest{ID: p.id, Target: n.podOf(p.id), Block: p.kind.block})
}

func (n *node) writeAt(p promise, text string, offset int) error {
	if err := n.publishFor(p); err != nil {
		return err
	}
	return writeDurably(n.podOf(p.id), n.dataOf(p.id, p.kind.block), text, offset)
}

// writing leaves the volume mounted.
func (t *tenant) writing(name string) *operation {
	page := t.newPage()
	return t.changing("write", name, func(p *promise) { p.content += page }, func(p promise) error {
		return t.writeAt(p, page, len(p.content))
	})
}

func (t *tenant) unmounting(name string) *operation {
	return t.changing("unmount", name, func(*promise) {}, func(p promise) error {
		return t.Unpublish(p.id, t.podOf(p.id))
	})
}

func (t *tenant) growing(name string) *operation {
	return t.changing("grow", name, func(p *promise) { p.size += p.kind.step }, func(p promise) error {
		err := t.publishFor(p)
		if err == nil {
			_, err = t.Grow(p.id, t.podOf(p.id), SizeRange{Required: p.size + p.kind.step})
		}
		return err
	})
}

func (t *tenant) assigning(name string) *operation {
	claim := volume.Claim{Namespace: "shop", Name: strings.TrimSpace(t.newPage())}
	return t.changing("assign", name, func(p *promise) { p.claim = claim }, func(p promise) error {
		return t.SetClaim(p.id, claim)
	})
}

// exporting takes a temporary snapshot if the volume is mounted.
func (t *tenant) exporting(name string) *operation {
	return t.changing("export", name, func(*promise) {}, func(p promise) error {
		return t.Read(t.t.Context(), p.id, func(_ context.Context, _ Volume, from tree.Place) error {
			content, err := contentAt(from)
			if err == nil && content != p.content && !t.off.Load() {
				t.t.Errorf("the export of %s holds %q, want %s", name, strings.Fields(content), p)
			}
			return err
		})
	})
}

func (t *tenant) deleting(name string) *operation {
	return t.changing("delete", name, func(p *promise) {
		if p.where = absent; p.kept {
			p.where = inTrash
		}
	}, func(p promise) error {
		if p.snapshot {
			return t.DeleteSnapshot(p.id)
		}
		if err := t.Unpublish(p.id, t.podOf(p.id)); err != nil {
			return err
		}
		return t.Delete(p.id)
	})
}

func (t *tenant) restoring(name string) *operation {
	return t.changing("restore", name, func(p *promise) { p.where = inService }, func(p promise) error {
		_, err := t.Restore(t.t.Context(), p.id)
		return err
	})
}

func (t *tenant) purging(name string) *operation {
	return t.changing("purge", name, func(p *promise) { p.where = absent },
		func(p promise) error { return t.Purge(p.id) })
}
