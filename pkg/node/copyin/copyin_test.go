package copyin

import (
	"context"
	"encoding/json"
	"io"
	"os"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
	"github.com/localpath-csi/localpath-csi/tests/treetest"
)

func TestMain(m *testing.M) {
	testenv.SeedProperties(100)
	m.Run()
}

var live, last = nodeapi.CopyOrder{Pass: nodeapi.LivePass}, nodeapi.CopyOrder{Pass: nodeapi.LastPass}

// open copies the folder data of from to that of to.
func open(t *testing.T, from, to string) *Copier {
	testenv.Must(t, os.MkdirAll(to+"/data", 0o755))
	c, err := Open(from, to, []string{"data"})
	testenv.Must(t, err)
	t.Cleanup(c.Close)
	return c
}

func wantEqual(t *testing.T, from, to string) {
	t.Helper()
	if want, got := treetest.Inventory(t, from+"/data"), treetest.Inventory(t, to+"/data"); !slices.Equal(got, want) {
		t.Errorf("the copy has\n%s\nwant\n%s", strings.Join(got, "\n"), strings.Join(want, "\n"))
	}
}

func TestOrdersEndInAnExactCopy(t *testing.T) {
	from, to := treetest.OwnFilesystem(t, "ext4"), treetest.OwnFilesystem(t, "ext4")
	testenv.Write(t, from+"/data/folder/file", "one")
	testenv.Write(t, from+"/data/gone", "soon")
	testenv.Write(t, to+"/data/surplus", "from an earlier try")
	input, orders := io.Pipe()
	reports, output := io.Pipe()
	served := make(chan error)
	c := open(t, from, to)
	go func() { served <- Serve(t.Context(), c, input, output, nodeapi.CopySilence) }()
	lines := json.NewDecoder(reports)
	do := func(order nodeapi.CopyOrder) {
		testenv.Must(t, json.NewEncoder(orders).Encode(order))
		var report nodeapi.CopyReport
		for !report.Done {
			testenv.Must(t, lines.Decode(&report))
		}
		if report.Error != "" || report.Total == 0 {
			t.Fatalf("got %+v", report)
		}
	}
	do(live)
	testenv.Must(t, os.Remove(from+"/data/gone"))
	testenv.Write(t, from+"/data/folder/file", "two")
	do(last)
	wantEqual(t, from, to)
	testenv.Must(t, orders.Close())
	testenv.Must(t, <-served)
}

func TestACopierEndsWhenThePluginFallsSilent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		input, orders := io.Pipe()
		defer orders.Close()
		if err := Serve(t.Context(), &Copier{}, input, io.Discard, nodeapi.CopySilence); err == nil {
			t.Error("it took silence for the end")
		}
	})
}

func TestTheLastPassFailsWhileSomethingWrites(t *testing.T) {
	t.Parallel()
	from, to := treetest.OwnFilesystem(t, "ext4"), treetest.OwnFilesystem(t, "ext4")
	testenv.Write(t, from+"/data/file", "one")
	c := open(t, from, to)
	p := c.pairs[0]
	p.copy = mirror.NewCopy(tree.Place{Dir: p.from}, tree.Place{Dir: p.to}, mirror.Options{OnRead: func(linux.FileID) {
		if err := treetest.Overwrite(from+"/data/file", []byte("longer"), 0); err != nil {
			t.Error(err)
		}
	}})
	if err := c.Pass(t.Context(), last); err == nil || !strings.Contains(err.Error(), "still writes") {
		t.Errorf("got %v", err)
	}
}

func TestASourceThatDoesNotFitIsRefusedBeforeItIsCopied(t *testing.T) {
	from, to := testenv.TempDir(t), testenv.NewFilesystem(t, "ext4", 32<<20).Path
	var space unix.Statfs_t
	testenv.Must(t, unix.Statfs(to, &space))
	testenv.Write(t, from+"/data/file", strings.Repeat("x", int(space.Bavail)*int(space.Bsize)-256<<10))
	err := open(t, from, to).Pass(context.Background(), nodeapi.CopyOrder{Pass: nodeapi.LivePass, KeepFree: true})
	if err == nil || !strings.Contains(err.Error(), "does not fit") {
		t.Errorf("got %v", err)
	}
	testenv.Must(t, testenv.Holds(to+"/data"))
}

func TestACheckWritesNothingAndNamesNoFlagInAnUndo(t *testing.T) {
	from, to := testenv.TempDir(t), testenv.NewFilesystem(t, "ext4", 32<<20).Path
	check := nodeapi.CopyOrder{Pass: nodeapi.CheckPass, Undo: true}
	testenv.Write(t, from+"/data/small", "one")
	testenv.Must(t, open(t, from, to).Pass(t.Context(), check))
	testenv.Write(t, from+"/data/large", strings.Repeat("x", 33<<20))
	err := open(t, from, to).Pass(t.Context(), check)
	if err == nil || !strings.Contains(err.Error(), "does not fit") || strings.Contains(err.Error(), "--") {
		t.Errorf("got %v", err)
	}
	testenv.Must(t, testenv.Holds(to+"/data"))
}

// ownerNoter notes as whom each directory is made.
type ownerNoter struct {
	withoutServerACLs
	owners map[string]uint32
}

func (n ownerNoter) KeepDir(name string, uid, gid uint32) error {
	n.owners[name] = uid
	return n.withoutServerACLs.KeepDir(name, uid, gid)
}

func TestADirectoryIsMadeAsItsOwner(t *testing.T) {
	from, to := treetest.OwnFilesystem(t, "ext4"), testenv.TempDir(t)
	testenv.Write(t, from+"/data/folder/file", "one")
	testenv.Must(t, os.Chown(from+"/data/folder", 70, 70))
	p := open(t, from, to).pairs[0]
	target := mirror.NewTarget(tree.Place{Dir: p.to}, mirror.Options{})
	sink := ownerNoter{withoutServerACLs{target}, map[string]uint32{}}
	_, err := mirror.NewCopyTo(tree.Place{Dir: p.from}, sink, 1, mirror.Options{}).Pass(t.Context(), mirror.Idle)
	if err != nil || sink.owners["folder"] != 70 {
		t.Errorf("got %v and owners %v", err, sink.owners)
	}
}

func TestAStagedVolumeIsFound(t *testing.T) {
	proc := t.TempDir()
	testenv.Write(t, proc+"/self/mountinfo",
		"30 1 8:1 / /var/lib/kubelet/plugins/kubernetes.io/csi/other/1f/globalmount rw - ext4 /dev/sda1 rw\n")
	staged, err := Users(proc, "", nodeapi.UsersQuery{Staged: []string{"other/1f", "other/2e"}})
	if err != nil || !slices.Equal(staged, []string{"other/1f"}) {
		t.Errorf("got %v and %v", staged, err)
	}
}

func TestDevicesAreFoundWhileMappedOrStaged(t *testing.T) {
	proc, kubelet := t.TempDir(), t.TempDir()
	var table strings.Builder
	for _, point := range []string{
		"kubernetes.io/csi/volumeDevices/pv/dev/mapped", "kubernetes.io/csi/volumeDevices/publish/pv/published",
		"kubernetes.io~local-volume/volumeDevices/pv/local", "kubernetes.io/iscsi/volumeDevices/iface/lun-0/iscsi",
		"kubernetes.io/csi/volumeDevices/pv-old/dev/copier",
	} {
		table.WriteString("30 1 0:5 /sdb /var/lib/kubelet/plugins/" + point + " rw - devtmpfs udev rw\n")
	}
	testenv.Write(t, proc+"/self/mountinfo", table.String())
	staged := kubelet + "/plugins/kubernetes.io/csi/volumeDevices/staging/pv"
	testenv.Must(t, os.MkdirAll(staged, 0o755))
	query := nodeapi.UsersQuery{PVs: []string{"pv"}, Pods: []string{"iscsi"}, StagedDevices: []string{"pv", "pv-old"}}
	users, err := Users(proc, kubelet, query)
	if want := []string{staged, "iscsi", "local", "mapped", "published"}; err != nil || !slices.Equal(users, want) {
		t.Errorf("got %v and %v, want %v", users, err, want)
	}
	if _, err := Users(proc, "", query); err == nil {
		t.Error("a node that does not know the kubelet's folder has answered")
	}
}

func TestUsersAreFoundByMountAndByProcess(t *testing.T) {
	proc := t.TempDir()
	var table strings.Builder
	for _, point := range []string{
		"csi/volumes/kubernetes.io~csi/pv/mount", "nfs/volumes/kubernetes.io~nfs/pv",
		"copier/volumes/kubernetes.io~csi/pv-old/mount",
	} {
		table.WriteString("30 1 8:1 / /var/lib/kubelet/pods/" + point + " rw - ext4 /dev/sda1 rw\n")
	}
	testenv.Write(t, proc+"/self/mountinfo", table.String())
	testenv.Write(t, proc+"/7/cgroup", "0::/kubepods.slice/kubepods-pod1_2.slice/cri-containerd-f.scope\n")
	testenv.Write(t, proc+"/8/cgroup", "0::/kubepods/pod5-6/f\n")
	testenv.Must(t, os.Mkdir(proc+"/9", 0o755)) // it has just ended
	users, err := Users(proc, "", nodeapi.UsersQuery{PVs: []string{"pv"}, Pods: []string{"1-2", "3-4"}})
	if want := []string{"1-2", "csi", "nfs"}; err != nil || !slices.Equal(users, want) {
		t.Errorf("got %v and %v, want %v", users, err, want)
	}
}

func TestACopyInsideItsSourceIsRefused(t *testing.T) {
	from := testenv.TempDir(t)
	testenv.Write(t, from+"/data/file", "one")
	order := nodeapi.CopyOrder{Pass: nodeapi.CheckPass, Paths: map[string]string{"data": "/share/shop/data/new/data"}}
	err := open(t, from, from+"/data/new").Pass(t.Context(), order)
	if err == nil || !strings.Contains(err.Error(), "inside the old one") {
		t.Errorf("got %v", err)
	}
	testenv.Must(t, open(t, from, testenv.TempDir(t)).Pass(t.Context(), order)) // the source only has the same names
}
