package engine

import (
	"context"
	"errors"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

// podRunsAs is a cluster that answers only for a pod's users.
type podRunsAs struct {
	Cluster
	users []int64
	err   error
}

func (c podRunsAs) PodUsers(context.Context, string, string) ([]int64, error) { return c.users, c.err }

// makeDatabase fills a directory as user and group 999 would.
func makeDatabase(t *testing.T, dir string) {
	testenv.NeedRoot(t)
	testenv.Run(t, "sh", "-ec", `cd "$0"; umask 022; touch log; umask 077; mkdir db; touch db/key
		chown -R 999:999 log db; chmod 777 .`, dir)
}

func wantModes(t *testing.T, dir, want string) {
	t.Helper()
	listing := testenv.Run(t, "stat", "-c", "%a:%g", dir, dir+"/db", dir+"/db/key", dir+"/log")
	if got := strings.Join(strings.Fields(listing), " "); got != want {
		t.Errorf("the top, db, key and log have the modes and groups %s, want %s", got, want)
	}
}

func (n *node) mountForGroup(v Volume, group FSGroup, flags volume.MountFlags) {
	n.t.Helper()
	testenv.Must(n.t, n.Publish(PublishRequest{ID: v.ID, Target: n.target("t"), FSGroup: &group, Flags: flags}))
	testenv.Must(n.t, n.Unpublish(v.ID, n.target("t")))
}

const untouchedModes = "777:0 700:999 600:999 644:999"

func TestFSGroupOpensOnlyWhatThePodCannotUse(t *testing.T) {
	const kept, opened = "2777:7 700:7 600:7 644:7", "2777:7 2770:7 660:7 664:7"
	for name, c := range map[string]struct {
		users []int64
		want  string
	}{
		"the owner":             {[]int64{999}, kept},
		"root":                  {[]int64{0}, kept},
		"another user":          {[]int64{1000}, opened},
		"root and another user": {[]int64{0, 1000}, opened},
		"the image's user":      {[]int64{ImageUser}, "2777:7 700:7 600:7 664:7"},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			n.options.Cluster = podRunsAs{users: c.users}
			n.restart()
			v := n.create("v")
			makeDatabase(t, v.HostPath())
			n.mountForGroup(v, FSGroup{GID: 7, PodName: "pod"}, volume.ReadOnly)
			wantModes(t, v.HostPath(), untouchedModes)
			n.mountForGroup(v, FSGroup{GID: 7, PodName: "pod"}, 0)
			wantModes(t, v.HostPath(), c.want)
		})
	}
}

func TestARestartUnderTheSameFSGroupChangesNothingAndAsksNobody(t *testing.T) {
	testenv.NeedRoot(t)
	n := newNode(t)
	n.options.Cluster = podRunsAs{err: errors.New("the API server is away")}
	n.restart()
	v, err := n.tryCreate("v", 1, "mode", "0700")
	testenv.Must(t, err)
	group, dir := FSGroup{GID: 7, PodName: "pod"}, v.HostPath()
	n.mountForGroup(v, group, 0)
	testenv.Run(t, "sh", "-ec", `cd "$0"; umask 077; mkdir db; touch db/key log`, dir)
	n.mountForGroup(v, group, 0)
	wantModes(t, dir, "2770:7 2700:7 600:7 600:7")

	// A service may close the top directory, as root or as its new owner.
	testenv.Must(t, unix.Chmod(dir, 0o700))
	n.mountForGroup(v, group, 0)
	wantModes(t, dir, "700:7 2700:7 600:7 600:7")
	testenv.Must(t, errors.Join(os.Chown(dir, 999, -1), unix.Chmod(dir, 0o700)))
	n.mountForGroup(v, group, 0)
	group.GID++
	wantError(t, n.Publish(PublishRequest{ID: v.ID, Target: n.target("t"), FSGroup: &group}), volume.ErrOffline, "away")
	wantModes(t, dir, "700:7 2700:7 600:7 600:7")
}

func TestFSGroupMeansForAnAdoptedVolumeWhatItDidBefore(t *testing.T) {
	for wasHostPath, want := range map[bool]string{true: "2" + untouchedModes, false: "2777:7 700:7 600:7 664:7"} {
		from, to := startApart(t), startApart(t)
		a := AdoptRequest{Name: "v", Path: from.disk + "/theirs", IgnoreFSGroup: wasHostPath}
		testenv.Must(t, os.Mkdir(a.Path, 0o755))
		makeDatabase(t, a.Path)
		testenv.Must(t, unix.Chmod(a.Path, 0o2777))
		v, err := from.Adopt(a)
		testenv.Must(t, err)
		from.mountForGroup(v, FSGroup{GID: 7}, 0)
		wantModes(t, a.Path, want)
		moved, err := to.expect(v)
		testenv.Must(t, errors.Join(err, from.Fence(v.ID), transfer(t.Context(), from, to, v, moved, nil)))
		testenv.Must(t, to.Activate(moved.ID))
		to.mountForGroup(moved, FSGroup{GID: 7}, 0)
		wantModes(t, moved.HostPath(), want)
	}
}

func TestFSGroupFollowsNoLinkAndEntersNoMount(t *testing.T) {
	n := startNode(t)
	v, decoy := n.create("v"), testenv.TempDir(t)
	makeDatabase(t, decoy)
	inner := v.HostPath() + "/inner"
	testenv.Must(t, errors.Join(os.Symlink(decoy+"/log", v.HostPath()+"/link"),
		os.Mkdir(inner, 0o755), unix.Mount(decoy, inner, "", unix.MS_BIND, "")))
	n.mountForGroup(v, FSGroup{GID: 7}, 0)
	wantModes(t, decoy, untouchedModes)
}
