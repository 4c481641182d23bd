//go:build vm

package nfs

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/tests/daemon"
	"github.com/localpath-csi/localpath-csi/tests/soak"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
	"github.com/localpath-csi/localpath-csi/tests/treetest"
)

type parameters = map[string]string

// node is a driver with a disk, and with its own mount of the export as its share.
type node struct {
	*daemon.Daemon
	share
	health string
}

func startNode(t *testing.T, server *testenv.NFS, version string, port int) node {
	dir, mount, health := testenv.TempDir(t), server.Mount(version).Path, fmt.Sprint("127.0.0.1:", port)
	config := fmt.Sprintf(`{"storageClassConfigs": {"shared": {"sharedFileSystemPath": %q}, "local": {"nodePathMap":
		[{"node": "DEFAULT_PATH_FOR_NON_LISTED_NODES", "paths": [%q]}]}}}`, mount, dir+"/disk")
	testenv.Write(t, dir+"/config.json", config)
	testenv.Must(t, os.Chmod(dir, 0o755)) // so that any user reaches the targets
	n := node{share: share{T: t, disk: server.Folder, mount: mount}, health: "http://" + health + "/healthz"}
	n.Daemon = daemon.Start(t, daemon.Options{
		Dir: dir, Node: fmt.Sprint("node", port),
		Args: []string{"--config", dir + "/config.json", "--http-endpoint", health},
	})
	n.retry(func() error { return n.checkState("online") })
	return n
}

// retry repeats a call for as long as Kubernetes would do so at once.
func (n node) retry(call func() error) {
	n.Helper()
	var err error
	testenv.Eventually(n.T, func() error {
		err = call()
		if code := status.Code(err); code == codes.Aborted || code == codes.Unavailable || code == codes.Unknown {
			return err
		}
		return nil
	})
	n.must(err)
}

func (n node) admin(args ...string) string {
	n.Helper()
	output, err := n.Admin(args...)
	if err != nil {
		n.Fatalf("%q: %v: %s", args, err, output)
	}
	return output
}

func (n node) checkState(want string) error {
	var found nodeapi.Shared
	n.must(json.Unmarshal([]byte(n.admin("shared", "-o", "json")), &found))
	if len(found.Shares) != 1 || found.Shares[0].State != want {
		return fmt.Errorf("the shares are %+v, want one that is %s", found.Shares, want)
	}
	return nil
}

func capability(mode csi.VolumeCapability_AccessMode_Mode) *csi.VolumeCapability {
	return &csi.VolumeCapability{
		AccessMode: &csi.VolumeCapability_AccessMode{Mode: mode},
		AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{}},
	}
}

func request(name, class string, more parameters) *csi.CreateVolumeRequest {
	mode := csi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER
	if class == "local" {
		mode = csi.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER
	}
	r := &csi.CreateVolumeRequest{
		Name: name, Parameters: parameters{"storageClassConfig": class},
		VolumeCapabilities: []*csi.VolumeCapability{capability(mode)},
	}
	maps.Copy(r.Parameters, more)
	return r
}

func (n node) create(r *csi.CreateVolumeRequest) (id string) {
	n.Helper()
	n.retry(func() error {
		made, err := n.CreateVolume(n.Context(), r)
		id = made.GetVolume().GetVolumeId()
		return err
	})
	return id
}

func (n node) publish(r *csi.CreateVolumeRequest, id string) (target string, unpublish func()) {
	n.Helper()
	target = filepath.Join(n.Dir, "target-"+r.GetName())
	n.retry(func() error {
		_, err := n.NodePublishVolume(n.Context(), &csi.NodePublishVolumeRequest{
			VolumeId: id, TargetPath: target, VolumeCapability: r.GetVolumeCapabilities()[0],
		})
		return err
	})
	return target, func() {
		_, err := n.NodeUnpublishVolume(n.Context(), &csi.NodeUnpublishVolumeRequest{VolumeId: id, TargetPath: target})
		n.must(err)
	}
}

func (n node) tryDelete(id string) error {
	_, err := n.DeleteVolume(n.Context(), &csi.DeleteVolumeRequest{VolumeId: id})
	return err
}

func (n node) delete(ids ...string) {
	n.Helper()
	for _, id := range ids {
		n.retry(func() error { return n.tryDelete(id) })
	}
}

func TestVMDriversOnNFS(t *testing.T) {
	for i, c := range []struct{ options, a, b string }{{"root_squash", "4.2", "3"}, {"no_root_squash", "3", "4.1"}} {
		t.Run(c.options, func(t *testing.T) {
			t.Parallel()
			server := testenv.NewNFS(t, c.options)
			a, b := startNode(t, server, c.a, 19000+2*i), startNode(t, server, c.b, 19001+2*i)
			seeEachOthersWrites(a, b)
			// Each export takes one of the two long stories, unless there is time for both.
			if c.options == "root_squash" || soak.Long() {
				createAndDeleteAtOnce(a, b)
				trashCopyAndErasePrivateFiles(a, b)
			}
			if c.options != "root_squash" || soak.Long() {
				outlastAHungServer(server, a, b)
			}
			t.Log("all is erased")
			testenv.Eventually(t, func() error {
				meta := server.Folder + "/.localpath/shared/"
				return errors.Join(testenv.Holds(server.Folder, ".localpath"), testenv.Holds(meta+"volumes"),
					testenv.Holds(meta+"aside"), testenv.Holds(meta+"drafts"), testenv.Holds(meta+"erasing"))
			})
		})
	}
}

func seeEachOthersWrites(a, b node) {
	a.T.Log("each node sees the other's writes")
	r := request("both", "shared", nil)
	id := a.create(r)
	here, leaveHere := a.publish(r, id)
	there, leaveThere := b.publish(r, id)
	testenv.Write(a.T, here+"/file", "from a")
	testenv.WantFile(a.T, there+"/file", "from a")
	testenv.Write(a.T, there+"/file", "and from b")
	testenv.WantFile(a.T, here+"/file", "and from b")
	a.wantNoDelegatedRecords()
	leaveHere()
	a.wantError(a.tryDelete(id), "still mounted", b.Node)
	leaveThere()
	a.delete(id)
}

// wantNoDelegatedRecords goes by the server's own list. A node that held one could stall all others by dying.
func (n node) wantNoDelegatedRecords() {
	locks, err := os.ReadFile("/proc/locks")
	n.must(err)
	for _, folder := range []string{"volumes", "paths", "mounts"} {
		files, _ := filepath.Glob(n.disk + "/.localpath/shared/" + folder + "/*")
		if len(files) == 0 {
			n.Errorf("%s is empty", folder)
		}
		for _, file := range files {
			var s unix.Stat_t
			n.must(unix.Stat(file, &s))
			held := fmt.Sprintf(`DELEG .* %02x:%02x:%d `, unix.Major(s.Dev), unix.Minor(s.Dev), s.Ino)
			if regexp.MustCompile(held).Match(locks) {
				n.Errorf("%s is delegated", file)
			}
		}
	}
}

// createAndDeleteAtOnce does what the provisioners of all nodes do under Immediate binding.
func createAndDeleteAtOnce(a, b node) {
	a.T.Log("both create and delete at once")
	atOnce := func(call func(i int, n node) error) {
		var group errgroup.Group
		for i, n := range []node{a, b} {
			group.Go(func() error {
				for {
					if err := call(i, n); status.Code(err) != codes.Aborted {
						return err
					}
				}
			})
		}
		a.must(group.Wait())
	}
	for range 3 { // the name comes back, as each node's caches remember
		var ids [2]string
		atOnce(func(i int, n node) error {
			made, err := n.CreateVolume(n.Context(), request("contested", "shared", nil))
			ids[i] = made.GetVolume().GetVolumeId()
			return err
		})
		if a.must(testenv.Holds(a.disk, ".localpath", "contested")); ids[0] != ids[1] {
			a.Fatalf("the nodes have made %q", ids)
		}
		atOnce(func(_ int, n node) error { return n.tryDelete(ids[0]) })
		a.must(testenv.Holds(a.disk, ".localpath"))
	}
}

func trashCopyAndErasePrivateFiles(a, b node) {
	a.T.Log("private files go to the trash and back")
	private := parameters{"uid": "1000", "gid": "1001", "mode": "0700"}
	kept := request("private", "shared", private)
	kept.Parameters["keepDeletedFor"] = "1h"
	id := a.create(kept)
	a.plant(a.disk + "/private")
	want := treetest.Inventory(a.T, a.disk+"/private")

	b.delete(id)
	a.must(testenv.Holds(a.disk, ".localpath"))
	a.admin("restore", id)
	a.wantHolds(a.disk+"/private", want)
	target, unpublish := b.publish(kept, id)
	a.must(as(alice, func() error { _, err := os.ReadFile(target + "/private/secret"); return err }))
	unpublish()

	a.T.Log("and into a snapshot and a clone")
	var snapshot string
	a.retry(func() error {
		made, err := a.CreateSnapshot(a.Context(), &csi.CreateSnapshotRequest{Name: "snapshot", SourceVolumeId: id})
		snapshot = made.GetSnapshot().GetSnapshotId()
		return err
	})
	restored, clone := request("restored", "shared", private), request("clone", "shared", private)
	restored.VolumeContentSource = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Snapshot{
		Snapshot: &csi.VolumeContentSource_SnapshotSource{SnapshotId: snapshot},
	}}
	clone.VolumeContentSource = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Volume{
		Volume: &csi.VolumeContentSource_VolumeSource{VolumeId: id},
	}}
	copies := []string{b.create(restored), b.create(clone)}
	for _, name := range []string{"private", "restored", "clone"} {
		a.wantHolds(a.disk+"/"+name, want)
	}

	_, err := b.DeleteSnapshot(b.Context(), &csi.DeleteSnapshotRequest{SnapshotId: snapshot})
	a.must(err)
	a.delete(append(copies, id)...)
	b.admin("purge", id)
}

func outlastAHungServer(server *testenv.NFS, a, b node) {
	a.T.Log("the server hangs")
	r := request("waiting", "shared", nil)
	id := a.create(r)
	target, unpublish := a.publish(r, id)
	testenv.Write(a.T, target+"/file", "before")

	server.Hang()
	defer server.Resume()
	ctx, cancel := context.WithTimeout(a.Context(), time.Second)
	defer cancel()
	if _, err := a.CreateVolume(ctx, request("late", "shared", nil)); err == nil {
		a.Fatal("a volume was made on a hung server")
	}
	a.serveLocally("first")
	a.T.Log("the driver restarts meanwhile")
	a.Restart()
	a.serveLocally("second")
	if a.checkState("online") == nil {
		a.Error("a share that has never answered is online")
	}

	a.T.Log("the server resumes")
	server.Resume()
	testenv.WantFile(a.T, target+"/file", "before")
	late := a.create(request("late", "shared", nil))
	unpublish()
	b.delete(id, late)
}

func (n node) serveLocally(name string) {
	r := request(name, "local", nil)
	id := n.create(r)
	target, unpublish := n.publish(r, id)
	testenv.Write(n.T, target+"/file", name)
	if listed := n.admin("volumes"); !strings.Contains(listed, id) {
		n.Errorf("the volumes are:\n%s", listed)
	}
	_, err := n.ListVolumes(n.Context(), &csi.ListVolumesRequest{})
	n.must(err)
	unpublish()
	n.delete(id)
	get, err := http.NewRequestWithContext(n.Context(), http.MethodGet, n.health, nil)
	n.must(err)
	response, err := http.DefaultClient.Do(get)
	n.must(err)
	if n.must(response.Body.Close()); response.StatusCode != http.StatusOK {
		n.Errorf("/healthz says %s", response.Status)
	}
}
