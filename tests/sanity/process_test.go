package sanity

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/localpath-csi/localpath-csi/tests/daemon"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func TestASecondDaemonIsRefusedAndTheFirstServesOn(t *testing.T) {
	first := daemon.Start(t, daemon.Options{})
	err := daemon.New(t, daemon.Options{Node: "node2", Disks: first.Disks}).TryStart()
	if err == nil || !strings.Contains(err.Error(), `"node1"`) ||
		!strings.Contains(err.Error(), "a folder for each node") {
		t.Errorf("on the same disk: %v", err)
	}
	other := testenv.TempDir(t)
	for phrase, stateDir := range map[string]string{
		"another running driver": first.Dir, "another process serves": other,
	} {
		output, err := exec.CommandContext(t.Context(), daemon.Binary(t), "node", "--endpoint", "unix://"+first.Socket,
			"--node-id", "node2", "--data-dir", other+"/disk", "--state-dir", stateDir).CombinedOutput()
		if err == nil || !strings.Contains(string(output), phrase) {
			t.Errorf("on the same socket: %v\n%s", err, output)
		}
	}
	create(t, first, createRequest("v"))
}

func TestAcknowledgedCallsOutliveAKill(t *testing.T) {
	d := daemon.Start(t, daemon.Options{})
	var acknowledged sync.Map
	for round := range 5 {
		var callers sync.WaitGroup
		client, some := d.ControllerClient, make(chan struct{}, 1000)
		for caller := range 8 {
			callers.Go(func() {
				for i := range 100 {
					response, err := client.CreateVolume(t.Context(),
						createRequest(fmt.Sprintf("v%d-%d-%d", round, caller, i)))
					if err != nil {
						return
					}
					acknowledged.Store(response.GetVolume().GetVolumeId(), nil)
					some <- struct{}{}
				}
			})
		}
		for range 10 + round {
			<-some
		}
		d.Kill()
		callers.Wait()
		d.Restart()
	}
	listed, err := d.ListVolumes(t.Context(), &csi.ListVolumesRequest{})
	testenv.Must(t, err)
	for _, entry := range listed.GetEntries() {
		acknowledged.Delete(entry.GetVolume().GetVolumeId())
		_, statErr := os.Stat(entry.GetVolume().GetVolumeContext()["path"])
		_, err := d.DeleteVolume(t.Context(), &csi.DeleteVolumeRequest{VolumeId: entry.GetVolume().GetVolumeId()})
		testenv.Must(t, errors.Join(statErr, err))
	}
	for id := range acknowledged.Range {
		t.Errorf("volume %s is lost", id)
	}
	d.Kill()
	d.Restart()
	testenv.Eventually(t, func() error { return pristine(d.Disks[0]) })
}

func TestTheCommandInAnOfflineMessageCanBePasted(t *testing.T) {
	dir := testenv.TempDir(t)
	d := daemon.Start(t, daemon.Options{Dir: dir, Disks: []string{dir + "/it's a $disk"}})
	id := create(t, d, createRequest("v")).GetVolumeId()
	testenv.Must(t, os.Rename(d.Disks[0], dir+"/pulled"))
	_, err := d.DeleteVolume(t.Context(), &csi.DeleteVolumeRequest{VolumeId: id})
	wantCode(t, err, codes.Unavailable, d.Disks[0])
	if listing, _ := d.Admin("disks"); !strings.Contains(listing, "offline") {
		t.Errorf("disks printed:\n%s", listing)
	}
	command := regexp.MustCompile("`localpath-csi (.*)`").FindStringSubmatch(err.Error())[1]
	testenv.Run(t, "sh", "-c", daemon.Binary(t)+" "+command)
	id = create(t, d, createRequest("w")).GetVolumeId()
	if listing, err := d.Admin("volumes", "-o", "json"); err != nil || !strings.Contains(listing, id) {
		t.Errorf("volumes printed %s: %v", listing, err)
	}
}

// startWithHTTP starts a driver, and gives a function that fetches a page from it.
func startWithHTTP(t *testing.T) (*daemon.Daemon, func(page string) string) {
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	testenv.Must(t, err)
	address := listener.Addr().String()
	testenv.Must(t, listener.Close())
	return daemon.Start(t, daemon.Options{Args: []string{"--http-endpoint", address}}), func(page string) string {
		response, err := http.Get("http://" + address + page)
		testenv.Must(t, err)
		defer response.Body.Close()
		body, err := io.ReadAll(response.Body)
		testenv.Must(t, err)
		return string(body)
	}
}

func TestHealthVersionAndACleanStop(t *testing.T) {
	d, get := startWithHTTP(t)
	if health := get("/healthz"); health != "ok\n" {
		t.Errorf("/healthz says %q", health)
	}
	info, err := d.GetPluginInfo(t.Context(), &csi.GetPluginInfoRequest{})
	testenv.Must(t, err)
	if version := testenv.Run(t, daemon.Binary(t), "--version"); !strings.HasSuffix(version,
		" "+info.GetVendorVersion()+"\n") {
		t.Errorf("--version says %q, and CSI %q", version, info.GetVendorVersion())
	}
	request := createRequest("v")
	request.Secrets = map[string]string{"password": "hunter2"}
	create(t, d, request)
	testenv.Must(t, d.Stop())
	if _, err := os.Stat(d.Socket); err == nil || strings.Count(d.Log(), "Created volume") != 1 ||
		strings.Contains(d.Log(), "hunter2") {
		t.Errorf("socket: %v; log:\n%s", err, d.Log())
	}
}
