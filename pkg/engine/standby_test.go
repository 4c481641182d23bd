package engine

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func startInMemory(t *testing.T, fstype string, bytes int64) *node {
	return startNode(t, testenv.NewFilesystemInMemory(t, fstype, bytes).Path+"/disk")
}

func startTwo(t *testing.T, fstype string) (from, to *node) {
	return startInMemory(t, fstype, 2<<30), startInMemory(t, fstype, 2<<30)
}

func randomText(bytes int64) string {
	data := make([]byte, bytes)
	_, _ = rand.Read(data)
	return string(data)
}

func TestAStandbyOfEveryBackendFollowsItsPrimaryAndTakesOver(t *testing.T) {
	t.Parallel()
	for _, fstype := range []string{"ext4", "xfs"} {
		for _, k := range []kind{softKind, nestedKind, rawKind, ext4Kind, xfsKind} {
			t.Run(fstype+"/"+k.name, func(t *testing.T) {
				t.Parallel()
				from, to := startTwo(t, fstype)
				followAndTakeOver(from, to, k)
			})
		}
	}
}

func followAndTakeOver(from, to *node, k kind) {
	t, v := from.t, from.holding("v", k, "first")
	p := protect(from, to, v)
	id := p.standbys[0]
	if got, want := to.Disks()[0].Reserved, from.Disks()[0].Reserved; got != want {
		t.Errorf("the standby reserves %d bytes, and its primary %d", got, want)
	}
	_, err := to.promote(id, "early")
	wantError(t, err, volume.ErrNotFound, "no whole copy")
	p.round()
	p.wantCaughtUp()
	p.stamp("second")
	p.round()
	p.wantCaughtUp()

	testenv.Must(t, errors.Join(p.connect(), from.publishFor(promise{id: v.ID, kind: k})))
	_, err = from.Grow(v.ID, from.podOf(v.ID), SizeRange{Required: v.Size + k.step})
	testenv.Must(t, errors.Join(err, from.endPod(v.ID, from.podOf(v.ID))))
	if _, err = p.sender.Round(t.Context()); !errors.Is(err, volume.ErrBusy) || p.sender.Broken() == nil {
		t.Fatalf("a round after a growth gives %v", err)
	}
	p.follow()
	p.round()
	p.wantCaughtUp()

	from.replace(fromBackup(p.primaries[0], "reverted"))
	p.round()
	p.wantCaughtUp()

	to.restart()
	pod := PublishRequest{ID: id, Target: to.target("early"), Block: k.block}
	for _, move := range []string{"undone", "move", "move"} {
		if to.Publish(pod) == nil || to.Delete(id) == nil {
			t.Fatal("a copy that is not in service was mounted or deleted")
		}
		promoted, err := to.promote(id, move)
		if err != nil || promoted.State != volume.Arrived || promoted.Move != move || promoted.Size != v.Size+k.step {
			t.Fatalf("it is promoted to %+v, %v", promoted.Volume, err)
		}
	}
	if err := p.tryRound(); !errors.Is(err, volume.ErrRefused) {
		t.Errorf("a round to a promoted standby gives %v", err)
	}
	testenv.Must(t, to.Activate(id))
	wantError(t, to.DeleteStandby(id), volume.ErrRefused, "kept")
	wantError(t, to.TrashStandby(id), volume.ErrRefused, "kept")
	serving, err := to.Get(id)
	testenv.Must(t, err)
	to.wantContent(serving, "reverted")
	testenv.Must(t, to.patiently(func() error { return to.Delete(id) }))
	to.wantNothingLeft()
}

func TestAStandbyThatIsGivenUpLeavesNothing(t *testing.T) {
	t.Parallel()
	from, to := startTwo(t, "ext4")
	for i, k := range []kind{nestedKind, rawKind, ext4Kind} {
		v := from.holding(fmt.Sprint("v", i), k, "first")
		testenv.Must(t, to.TrashStandby(protect(from, to, v).standbys[0])) // it has no copy yet
		to.wantNothingLeft()
		p := protect(from, to, v)
		p.round()
		testenv.Must(t, errors.Join(to.DeleteStandby(p.standbys[0]), to.DeleteStandby(p.standbys[0])))
		to.wantNothingLeft()

		p.follow()
		p.round()
		testenv.Must(t, to.TrashStandby(p.standbys[0]))
		if kept := to.Trash(); len(kept) != 1 || !kept[0].Spare || len(to.Standbys()) > 0 {
			t.Fatalf("the trash has %+v", kept)
		}
		restored, err := to.Restore(t.Context(), p.standbys[0])
		testenv.Must(t, err)
		to.wantContent(restored, "first")
		testenv.Must(t, to.patiently(func() error { return to.Delete(restored.ID) }))
		to.wantNothingLeft()
	}
}

func TestAStandbyOfANearlyFullVolumeTakesDataThatMoves(t *testing.T) {
	t.Parallel()
	from, to := startTwo(t, "ext4")
	moveAboutWhenNearlyFull(from, to, hard, 32*mebibyte)
}

func moveAboutWhenNearlyFull(from, to *node, class []string, size int64) {
	t, large := from.t, randomText(size*9/16)
	v, err := from.tryCreate("full", size, class...)
	testenv.Must(t, err)
	p := protect(from, to, v)
	change := func(change func(root string) error) {
		from.inside(v.ID, func(root string) { testenv.Must(t, change(root)) })
	}
	move := func(old, name string) func(string) error {
		return func(root string) error { return os.Rename(root+old, root+name) }
	}
	refill := func(old, name string) func(string) error {
		return func(root string) error {
			return errors.Join(os.Truncate(root+old, 0), os.WriteFile(root+name, []byte(large), 0o644))
		}
	}
	change(func(root string) error {
		return errors.Join(os.MkdirAll(root+"a/b", 0o755), os.WriteFile(root+"a/b/f", []byte(large), 0o644))
	})
	p.round()
	for _, next := range []func(string) error{
		move("a/b/f", "f"), move("f", "a/b/f"), refill("a/b/f", "f"), refill("f", "a/b/f"),
	} {
		change(next)
		p.round()
		p.wantCaughtUp()
	}

	// A standby with no generation takes a pass as it comes, and so meets the new files first.
	testenv.Must(t, to.withStandby(p.standbys[0], func(s *standby) error { return s.Save(volume.StandbyCopy{}) }))
	change(func(root string) error {
		err := os.Remove(root + "a/b/f")
		for i := range len(large) / mebibyte {
			err = errors.Join(err, os.WriteFile(fmt.Sprint(root, i), []byte(large[:mebibyte]), 0o644))
		}
		return err
	})
	_ = p.tryRound()
	p.round()
	p.wantCaughtUp()
}

func TestARoundThatTheStandbysDiskHasNoRoomForLeavesItsGeneration(t *testing.T) {
	t.Parallel()
	from, to := startInMemory(t, "ext4", 1<<30), startInMemory(t, "ext4", 128*mebibyte)
	v := from.create("v")
	p := protect(from, to, v)
	p.round()
	var stat unix.Statfs_t
	testenv.Must(t, unix.Statfs(to.disk, &stat))
	// The journal fits, and the data does not fit beside it.
	testenv.Write(t, v.HostPath()+"/large", randomText(int64(stat.Bavail)*stat.Bsize*55/100))
	err := p.tryRound()
	wantError(t, err, volume.ErrNoSpace)
	testenv.Must(t, errors.Join(to.SettleStandby(t.Context(), p.standbys[0]), os.Remove(v.HostPath()+"/large")))
	promoted, err := to.promote(p.standbys[0], "move")
	testenv.Must(t, errors.Join(err, testenv.Holds(promoted.HostPath(), "data"), to.DeleteIncoming(promoted.ID)))
	to.wantNothingLeft()
}

func TestAnIdleRoundCostsNextToNothingEvenAfterARestart(t *testing.T) {
	t.Parallel()
	from, to := startTwo(t, "ext4")
	p := protect(from, to, from.holding("soft", softKind, ""), from.holding("image", ext4Kind, ""))
	for _, v := range p.primaries {
		from.inside(v.ID, func(root string) {
			for i := range 50 {
				testenv.Write(t, fmt.Sprint(root, i), randomText(4096))
			}
		})
	}
	time.Sleep(1100 * time.Millisecond) // until their times are trusted
	p.round()
	for _, restart := range []func(){func() {}, from.restart, to.restart} {
		restart()
		if p.round(); p.wire.bytes.Load() > 500 || p.sender.Found().IsZero() {
			t.Errorf("%d bytes went over the wire, and it found %v", p.wire.bytes.Load(), p.sender.Found())
		}
	}
	p.wantCaughtUp()
}

func TestTheLastRoundWaitsForAFenceAndForThePod(t *testing.T) {
	t.Parallel()
	from, to := startTwo(t, "ext4")
	a, b := from.holding("a", ext4Kind, "first"), from.holding("b", softKind, "first")
	p := protect(from, to, a, b)
	p.round()
	pod, holder := from.mount(b, "pod"), ""
	last := func() error { return p.sender.LastRound(t.Context(), "move", func(h string) { holder = h }) }
	testenv.Must(t, errors.Join(p.connect(), from.Fence(a.ID)))
	wantError(t, last(), volume.ErrBusy, "not fenced")
	testenv.Must(t, from.Fence(b.ID))
	_, err := p.sender.Round(t.Context())
	wantError(t, err, volume.ErrBusy)
	if wantError(t, last(), volume.ErrBusy, "in use"); !strings.Contains(holder, pod) || p.state(1).Whole.Final != "" {
		t.Errorf("it is held by %q, and the standby has %+v", holder, p.state(1).Whole)
	}
	testenv.Write(t, pod+"/last", "write")
	testenv.Must(t, errors.Join(from.Unpublish(b.ID, pod), from.patiently(last)))
	_ = p.hangUp()
	if p.wantCaughtUp(); p.state(0).Whole.Final != "move" || p.state(1).Whole.Final != "move" {
		t.Errorf("the standbys have %+v and %+v", p.state(0).Whole, p.state(1).Whole)
	}
}

func TestASupersededVolumeIsKeptAndRestoredBesideItsSuccessorsStandby(t *testing.T) {
	t.Parallel()
	old, successor := startTwo(t, "ext4")
	for i, k := range []kind{softKind, nestedKind, rawKind, ext4Kind} {
		v := old.holding(fmt.Sprint("v", i), k, "first")
		p := protect(old, successor, v)
		p.round()
		serving, err := successor.promote(p.standbys[0], "move")
		testenv.Must(t, errors.Join(err, successor.Activate(serving.ID)))
		old.put(v, "alone")
		testenv.Must(t, errors.Join(old.Supersede(v.ID), old.Supersede(v.ID)))
		old.restart()
		wantError(t, old.publishFor(promise{id: v.ID, kind: k}), volume.ErrRefused)
		_, err = old.CreateStandby(t.Context(), serving.Volume, 0)
		wantError(t, err, volume.ErrBusy)
		testenv.Must(t, old.patiently(func() error { return old.TrashAsSpare(v.ID) }))
		old.restart()
		if kept := old.Trash(); len(kept) != 1 || kept[0].KeepSeconds != volume.Forever || kept[0].Spare ||
			old.IsDeleted(v.ID) {
			t.Fatalf("the trash has %+v", kept)
		}

		back := protect(successor, old, serving)
		testenv.Must(t, back.connect())
		restored, err := old.Restore(t.Context(), v.ID)
		if err != nil || restored.Name == v.Name || len(old.Trash()) > 0 {
			t.Fatalf("it is restored as %+v, %v", restored.Volume, err)
		}
		_, err = back.sender.Round(t.Context())
		testenv.Must(t, err)
		_ = back.hangUp()
		old.restart()
		old.wantContent(restored, "alone")
		back.wantCaughtUp()
	}
}

func TestASubstituteIsEmptyOrHasItsBackup(t *testing.T) {
	t.Parallel()
	from, to := startTwo(t, "ext4")
	sibling, err := to.CreateIncoming(t.Context(), IncomingRequest{Move: "move", Source: from.create("sibling").Volume})
	testenv.Must(t, err)
	for i, k := range []kind{softKind, rawKind, ext4Kind} {
		for _, age := range []string{"", "backup"} {
			lost := from.holding(fmt.Sprint("v", age, i), k, "lost")
			protect(from, to, lost) // it never got a copy, and holds the name
			request, backup, want := IncomingRequest{Move: "move", Source: lost.Volume}, (*Backup)(nil), ""
			if age != "" {
				backup, want = fromBackup(lost, age).Backup, age+lost.Name
			}
			made, err := to.CreateSubstitute(t.Context(), request, backup)
			testenv.Must(t, err)
			again, err := to.CreateSubstitute(t.Context(), request, backup)
			if err != nil || again.ID != made.ID || again.State != volume.Arrived || again.Size != lost.Size {
				t.Fatalf("it made %+v, and then %+v, %v", made.Volume, again.Volume, err)
			}
			testenv.Must(t, to.Activate(made.ID))
			if content, err := to.contentOf(made); err != nil || content != want {
				t.Errorf("%s holds %q, %v", made.Name, content, err)
			}
		}
	}
	if moving := to.Moving(); len(moving) != 1 || moving[0].ID != sibling.ID || len(to.Standbys()) > 0 {
		t.Errorf("of the move's other volume, %+v is left", moving)
	}
}

func TestAnImageThatIsHalfGrownLeavesItsStandbyWhole(t *testing.T) {
	t.Parallel()
	from, to := startTwo(t, "ext4")
	p := protect(from, to, from.holding("v", rawKind, "first"))
	p.round()
	whole := p.copies()
	from.inside(p.primaries[0].ID, func(image string) { testenv.Must(t, os.Truncate(image, 2*rawKind.size)) })
	for range 2 {
		err := p.tryRound()
		wantError(t, err, volume.ErrBusy, "growing")
	}
	if _, err := to.promote(p.standbys[0], "move"); err != nil || !slices.Equal(p.copies(), whole) {
		t.Errorf("its copy has changed, or is refused: %v", err)
	}
}

func TestARoundOfBusyVolumesIsOneInstant(t *testing.T) {
	t.Parallel()
	const uid = "11111111-2222-4333-8444-555555555555"
	root, written, copied := testenv.TempDir(t), testenv.TempDir(t), testenv.TempDir(t)
	inPod, from := newPodCgroup(t, root, uid), newNode(t, "/disk")
	from.options.HostRoot, from.options.KeepFreePercent = root, anyRoom
	from.restart()
	var group []Volume
	for name, limit := range map[string]string{"a": "soft", "b": "hard"} {
		v, err := from.tryCreate(name, 8*mebibyte, "sizeLimit", limit, "maxPause", "1m")
		pod := "pods/" + uid + "/volumes/kubernetes.io~csi/" + name
		testenv.Must(t, errors.Join(err, os.MkdirAll(from.target(pod), 0o755)))
		testenv.Must(t, os.Symlink(from.mount(v, pod+"/mount")+"/number", written+"/"+name))
		defer func() { testenv.Must(t, from.endPod(v.ID, from.target(pod+"/mount"))) }()
		group = append(group, v)
	}
	defer countWith(t, written, inPod)()
	p := protect(from, startInMemory(t, "ext4", 1<<30), group...)
	testenv.Must(t, p.connect())
	for range 2 { // the second goes through the journal
		if round, err := p.sender.Round(t.Context()); err != nil || round.Paused == 0 {
			t.Fatalf("the round gives %+v, %v", round, err)
		}
	}
	_ = p.hangUp()
	for i, v := range group {
		p.to.inside(p.standbys[i], func(root string) {
			number, err := os.ReadFile(root + "number")
			testenv.Must(t, errors.Join(err, os.WriteFile(copied+"/"+v.Name, number, 0o644)))
		})
	}
	wantOneInstant(t, copied)
}

// A disk that loses its power may keep a write and lose its file's times.
func TestAPrimaryWhoseDiskWasAwayIsComparedAnew(t *testing.T) {
	t.Parallel()
	filesystem := testenv.NewFilesystemInMemory(t, "ext4", 64*mebibyte)
	from := startNode(t, filesystem.Path+"/disk")
	p := protect(from, startInMemory(t, "ext4", 64*mebibyte), from.create("v"))
	p.round()
	testenv.Must(t, p.connect())
	await := func(online bool) {
		testenv.Eventually(t, func() error {
			if _, err := from.Get(p.primaries[0].ID); (err == nil) != online {
				return fmt.Errorf("the volume gives %w", err)
			}
			return nil
		})
	}
	filesystem.Unmount()
	await(false)
	filesystem.Mount()
	await(true)
	if _, err := p.sender.Round(t.Context()); err == nil || p.sender.Broken() == nil {
		t.Errorf("a round by the old memory gives %v", err)
	}
	p.round()
	p.wantCaughtUp()
}

func TestTheCopyThatASwitchOverLeavesBecomesTheStandby(t *testing.T) {
	t.Parallel()
	old, successor := startTwo(t, "ext4")
	for i, k := range []kind{softKind, nestedKind, rawKind, ext4Kind} {
		v := old.holding(fmt.Sprint("v", i), k, "first")
		if !k.block {
			old.inside(v.ID, func(root string) { testenv.Write(t, root+"large", randomText(mebibyte)) })
		}
		p := protect(old, successor, v)
		p.round()
		serving, err := successor.promote(p.standbys[0], "move")
		testenv.Must(t, errors.Join(err, successor.Activate(serving.ID), old.Fence(v.ID), old.TrashAsSpare(v.ID)))
		before := successor.inventory(serving.ID)

		back := protect(successor, old, serving)
		old.restart()
		if back.standbys[0] == v.ID || len(old.Trash()) > 0 || !slices.Equal(old.inventory(back.standbys[0]), before) {
			t.Fatalf("%s: the standby is %s, and the trash has %+v", k.name, back.standbys[0], old.Trash())
		}
		back.stamp("second")
		back.round()
		if back.wantCaughtUp(); back.wire.bytes.Load() > mebibyte/4 {
			t.Errorf("%s: %d bytes went over the wire", k.name, back.wire.bytes.Load())
		}
		testenv.Must(t, old.DeleteStandby(back.standbys[0]))
		old.wantNothingLeft()
	}
}

func TestAnOldCopyIsUnpublishedAndPurgedWhileAStandbyHasItsName(t *testing.T) {
	t.Parallel()
	old, successor := startTwo(t, "ext4")
	v := old.holding("v", softKind, "first")
	p := protect(old, successor, v)
	p.round()
	serving, err := successor.promote(p.standbys[0], "move")
	testenv.Must(t, errors.Join(err, successor.Activate(serving.ID), old.Supersede(v.ID), old.TrashAsSpare(v.ID)))
	back := protect(successor, old, serving)
	testenv.Must(t, back.connect())

	testenv.Must(t, errors.Join(old.Unpublish(v.ID, old.target("pod")), old.Delete(v.ID), old.Purge(v.ID)))
	if len(old.Trash()) > 0 {
		t.Errorf("the trash has %+v", old.Trash())
	}
	wantError(t, old.DeleteStandby(back.standbys[0]), volume.ErrBusy)
	_ = back.hangUp()
}

func TestAStandbyThatAFailoverPassesOverIsKept(t *testing.T) {
	t.Parallel()
	from, to := startTwo(t, "ext4")
	for i, passOver := range []func(lost Volume, standby volume.ID) error{
		func(_ Volume, standby volume.ID) error { return to.TrashPassedOver(standby) },
		func(lost Volume, _ volume.ID) error {
			_, err := to.CreateSubstitute(t.Context(), IncomingRequest{Move: "move", Source: lost.Volume}, nil)
			return err
		},
	} {
		v := from.holding(fmt.Sprint("v", i), softKind, "newest")
		p := protect(from, to, v)
		p.round()
		testenv.Must(t, passOver(v, p.standbys[0]))
		if kept := to.Trash(); len(kept) != 1 || !kept[0].Diverged || kept[0].Spare || !kept[0].Expires().IsZero() {
			t.Fatalf("the trash has %+v", kept)
		}
		restored, err := to.Restore(t.Context(), p.standbys[0])
		testenv.Must(t, err)
		if content, err := to.contentOf(restored); err != nil || content != "newest"+v.Name {
			t.Errorf("it holds %q, %v", content, err)
		}
	}
}
