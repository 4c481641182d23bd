package engine

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"slices"
	"testing"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

// historyPasser copies each volume into its history. It takes its time between them.
type historyPasser struct {
	copies []*mirror.Copy
	held   int
}

func (p *historyPasser) Pass(ctx context.Context, mode mirror.Mode) (bool, error) {
	if mode == mirror.Held {
		p.held++
	}
	for _, c := range p.copies {
		if _, err := c.Pass(ctx, mode); err != nil {
			return false, err
		}
		time.Sleep(10 * time.Millisecond)
	}
	return mode != mirror.Live, nil
}

func (*historyPasser) HasRead(context.Context, []linux.FileID) (bool, error) { return false, nil }

func (n *node) capture(ids ...volume.ID) (p *historyPasser, paused time.Duration, err error) {
	p = &historyPasser{}
	err = n.Capture(n.t.Context(), ids, func(ctx context.Context, all []Captured, find FindInstant) (err error) {
		for _, c := range all {
			options := mirror.Options{Reserve: c.Reserve, MmapTimes: c.MmapTimes}
			p.copies = append(p.copies, mirror.NewCopy(c.From, tree.Place{Dir: c.History}, options))
		}
		paused, err = find(ctx, p)
		return err
	})
	return p, paused, err
}

func (n *node) withHistory(v Volume) Volume {
	n.t.Helper()
	_, _, err := n.capture(v.ID)
	testenv.Must(n.t, err)
	return v
}

func (n *node) wantHistories(of ...Volume) {
	n.t.Helper()
	var names []string
	for _, v := range of {
		names = append(names, string(v.ID))
	}
	slices.Sort(names)
	testenv.Eventually(n.t, func() error { return testenv.Holds(n.disk+"/.localpath/history", names...) })
}

// newPodCgroup gives a host that sees only a new cgroup, and starts processes in a pod's group below that.
func newPodCgroup(t *testing.T, root, uid string) *unix.SysProcAttr {
	testenv.NeedRoot(t)
	mounts, err := mountinfo.GetMounts(mountinfo.FSTypeFilter("cgroup2"))
	if err != nil || len(mounts) == 0 {
		testenv.Missing(t, "needs cgroup v2")
	}
	own, err := os.MkdirTemp(mounts[0].Mountpoint, "localpath-test")
	testenv.Must(t, err)
	seen, pod := root+"/sys/fs/cgroup", own+"/kubepods/pod"+uid
	t.Cleanup(func() {
		_ = unix.Unmount(seen, unix.MNT_DETACH)
		testenv.Eventually(t, func() error {
			return exec.Command("find", own, "-depth", "-type", "d", "-delete").Run()
		})
	})
	testenv.Must(t, errors.Join(os.MkdirAll(pod, 0o755), os.MkdirAll(seen, 0o755),
		unix.Mount(own, seen, "", unix.MS_BIND, "")))
	group, err := os.Open(pod)
	testenv.Must(t, err)
	t.Cleanup(func() { _ = group.Close() })
	return &unix.SysProcAttr{UseCgroupFD: true, CgroupFD: int(group.Fd())}
}

func TestACaptureOfAGroupIsOneInstantUnderOnePause(t *testing.T) {
	const uid = "11111111-2222-4333-8444-555555555555"
	root, written, copied := testenv.TempDir(t), testenv.TempDir(t), testenv.TempDir(t)
	inPod, n := newPodCgroup(t, root, uid), newNode(t, "/disk")
	n.options.HostRoot, n.options.KeepFreePercent = root, anyRoom
	n.restart()
	var ids []volume.ID
	for name, limit := range map[string]string{"a": "soft", "b": "hard"} {
		v, err := n.tryCreate(name, 8*mebibyte, "sizeLimit", limit, "maxPause", "1m")
		testenv.Must(t, err)
		pod := "pods/" + uid + "/volumes/kubernetes.io~csi/" + name
		testenv.Must(t, os.MkdirAll(n.target(pod), 0o755))
		testenv.Must(t, errors.Join(os.Symlink(n.mount(v, pod+"/mount")+"/number", written+"/"+name),
			os.Symlink(root+"/disk/.localpath/history/"+string(v.ID)+"/number", copied+"/"+name)))
		defer func() { testenv.Must(t, n.endPod(v.ID, n.target(pod+"/mount"))) }()
		ids = append(ids, v.ID)
	}
	defer countWith(t, written, inPod)()
	passer, paused, err := n.capture(ids...)
	if err != nil || passer.held != 1 || paused == 0 {
		t.Fatalf("%d passes were held, for %s: %v", passer.held, paused, err)
	}
	wantOneInstant(t, copied)
}

func TestACaptureOfAGroupThatCannotBeHeldIsRefused(t *testing.T) {
	n := startNode(t)
	a, b := n.create("a"), n.create("b")
	n.mount(b, "no-pod")
	_, _, err := n.capture(a.ID, b.ID)
	wantError(t, err, volume.ErrRefused, "cannot be paused")
	for _, ids := range [][]volume.ID{nil, {b.ID, b.ID}} {
		_, _, err = n.capture(ids...)
		wantError(t, err, volume.ErrInvalid)
	}
}

func TestACaptureGivesWay(t *testing.T) {
	for name, call := range map[string]func(*node, Volume) error{
		"delete":  func(n *node, v Volume) error { return n.Delete(v.ID) },
		"fence":   func(n *node, v Volume) error { return n.Fence(v.ID) },
		"replace": func(n *node, v Volume) error { _, err := n.tryReplace(fromBackup(v, "new")); return err },
		"reuse":   func(n *node, v Volume) error { _, err := n.tryCreate("heir", 1, reusing(v.Path)...); return err },
	} {
		t.Run(name, func(t *testing.T) {
			n := startNode(t)
			a, b := n.create("a"), n.create("b")
			reading, ended := make(chan struct{}), make(chan error)
			go func() {
				ended <- n.Capture(t.Context(), []volume.ID{a.ID, b.ID},
					func(ctx context.Context, _ []Captured, _ FindInstant) error {
						close(reading)
						<-ctx.Done()
						return ctx.Err()
					})
			}()
			<-reading
			testenv.Eventually(t, func() error { return call(n, b) })
			wantError(t, <-ended, volume.ErrBusy, string(b.ID))
			if name == "fence" {
				_, _, err := n.capture(a.ID, b.ID)
				wantError(t, err, volume.ErrBusy)
				testenv.Must(t, n.Unfence(b.ID))
			}
			n.wantEmptied()
		})
	}
}

func TestACaptureLeavesHardVolumesTheirRoomAndGivesItsOwnBack(t *testing.T) {
	n := startWithAddedBackend(t) // whose hard volumes take no blocks ahead
	n.stop()
	n.disks = []string{testenv.NewFilesystem(t, "ext4", 128*mebibyte).Path + "/disk"}
	n.restart()
	v := n.create("v")
	_, err := n.tryCreate("hard", n.hardCapacity().Largest-16*mebibyte, "sizeLimit", "hard", "nodePath", n.disks[0])
	testenv.Must(t, err)
	s, err := n.pool.Acquire(v.ID)
	testenv.Must(t, err)
	defer s.Release()
	before := s.Reservation()
	err = n.Capture(t.Context(), []volume.ID{v.ID}, func(_ context.Context, all []Captured, _ FindInstant) error {
		testenv.Must(t, all[0].Reserve(8*mebibyte, false))
		if owed := s.Reservation().Owed; owed < before.Owed+8*mebibyte {
			t.Errorf("the disk owed %d bytes, and now owes %d", before.Owed, owed)
		}
		return all[0].Reserve(20*mebibyte, false)
	})
	wantError(t, err, volume.ErrNoSpace, "needs at least "+volume.FormatBytes(20*mebibyte))
	if after := s.Reservation(); after != before || len(s.Entries()) != 2 {
		t.Errorf("%+v became %+v, with %d entries", before, after, len(s.Entries()))
	}
}

func TestHistoryLastsAsLongAsItsVolume(t *testing.T) {
	n := startNode(t)
	plain := n.create("plain")
	n.replace(fromBackup(plain, "new"))
	wantError(t, n.WithHistory(plain.ID, nil), volume.ErrNotFound)
	testenv.Must(t, n.Delete(plain.ID))
	n.restart()
	if _, err := os.Stat(n.disk + "/.localpath/history"); err == nil {
		t.Fatal("a node without backups has a folder for them")
	}

	kept, doomed := n.withHistory(n.create("kept", "archiveOnDelete", "true")), n.withHistory(n.create("doomed"))
	testenv.Write(t, n.disk+"/theirs/data", "theirs")
	adopted, err := n.Adopt(AdoptRequest{Name: "theirs", Path: n.disk + "/theirs"})
	testenv.Must(t, err)
	damaged, run := n.withHistory(n.create("damaged")), volume.Run{Time: time.Unix(1e9, 0).UTC()}
	testenv.Must(t, errors.Join(n.NoteRun(kept.ID, volume.Snapshots, run), n.Delete(doomed.ID),
		n.Disown(n.withHistory(adopted).ID)))
	testenv.Must(t, errors.Join(n.Purge(n.replace(fromBackup(kept, "new"))[0].ID), n.Delete(kept.ID)))
	n.wantHistories(kept, damaged)

	n.create("doomed") // a later volume of its name
	n.stop()
	for _, left := range []Volume{doomed, adopted} {
		testenv.Write(t, n.disk+"/.localpath/history/"+string(left.ID)+"/file", "left by a crash")
	}
	testenv.Write(t, n.record("damaged"), "{")
	n.restart()
	n.wantHistories(kept, damaged)
	restored, err := n.Restore(t.Context(), kept.ID)
	if err != nil || !restored.History.Snapshots.Time.Equal(run.Time) {
		t.Fatalf("got %+v: %v", restored.Volume, err)
	}
	testenv.Must(t, n.WithHistory(kept.ID, func(history *linux.Dir) error {
		_, err := history.Stat("data")
		return err
	}))
	testenv.Must(t, errors.Join(n.Delete(kept.ID), n.Purge(kept.ID)))
	n.wantHistories(damaged)
}

// Its scheduled snapshots follow by themselves, and may not arrive, so their last run must not come along.
func TestAMovedVolumeKeepsItsLineAndItsLastBackup(t *testing.T) {
	from, to := startNode(t), startNode(t)
	v, err := from.FillFromBackup(t.Context(), from.request("v", mebibyte), &Backup{Write: filling("v"), Line: "first"})
	testenv.Must(t, err)
	run := volume.Run{Time: time.Unix(1e9, 0).UTC()}
	testenv.Must(t, errors.Join(from.NoteRun(v.ID, volume.Backups, run), from.NoteRun(v.ID, volume.Snapshots, run),
		from.Fence(v.ID)))
	v, err = from.Get(v.ID)
	testenv.Must(t, err)
	arriving, err := to.expect(v)
	testenv.Must(t, err)
	testenv.Must(t, errors.Join(transfer(t.Context(), from, to, v, arriving, func() {}), to.Activate(arriving.ID)))
	to.restart()
	if h := to.List()[0].History; h.Line != "first" || !h.Backups.Time.Equal(run.Time) || !h.Snapshots.Time.IsZero() {
		t.Errorf("it has %+v", h)
	}
}
