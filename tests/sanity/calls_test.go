package sanity

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/localpath-csi/localpath-csi/tests/daemon"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func mountCapability(options ...string) *csi.VolumeCapability {
	return &csi.VolumeCapability{
		AccessMode: &csi.VolumeCapability_AccessMode{Mode: csi.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER},
		AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{MountFlags: options}},
	}
}

func createRequest(name string) *csi.CreateVolumeRequest {
	return &csi.CreateVolumeRequest{Name: name, VolumeCapabilities: []*csi.VolumeCapability{mountCapability()}}
}

func create(t *testing.T, d *daemon.Daemon, request *csi.CreateVolumeRequest) *csi.Volume {
	t.Helper()
	response, err := d.CreateVolume(t.Context(), request)
	testenv.Must(t, err)
	return response.GetVolume()
}

func wantCode(t *testing.T, err error, code codes.Code, phrase string) {
	t.Helper()
	if status.Code(err) != code || !strings.Contains(status.Convert(err).Message(), phrase) {
		t.Errorf("got %v, want %s with %q", err, code, phrase)
	}
}

func TestBadCreatesAreRefusedAndLeaveNothing(t *testing.T) {
	d := daemon.Start(t, daemon.Options{})
	type request = csi.CreateVolumeRequest
	for _, c := range []struct {
		spoil  func(*request)
		code   codes.Code
		phrase string
	}{
		{func(r *request) { r.Name = "../escape" }, codes.InvalidArgument, "slash"},
		{func(r *request) { r.Name = strings.Repeat("x", 129) }, codes.InvalidArgument, "at most 128"},
		{func(r *request) { r.Parameters = map[string]string{"mdoe": "0770"} }, codes.InvalidArgument, `"mdoe"`},
		{func(r *request) {
			r.Parameters = map[string]string{"csi.storage.k8s.io/pvc/name": "../x"}
		}, codes.InvalidArgument, "slash"},
		{func(r *request) {
			r.MutableParameters = map[string]string{"iops": "1"}
		}, codes.InvalidArgument, "volumeAttributesClassName"},
		{func(r *request) { r.VolumeCapabilities[0] = mountCapability("remount") }, codes.InvalidArgument, "noatime"},
		{func(r *request) {
			r.CapacityRange = &csi.CapacityRange{RequiredBytes: -1}
		}, codes.InvalidArgument, "capacity range"},
		{func(r *request) {
			r.Parameters = map[string]string{"sizeLimit": "hard", "backend": "quota"}
			r.VolumeCapabilities[0].AccessType = &csi.VolumeCapability_Block{Block: &csi.VolumeCapability_BlockVolume{}}
		}, codes.InvalidArgument, "volumeMode: Filesystem"},
		{func(r *request) {
			r.VolumeContentSource = &csi.VolumeContentSource{
				Type: &csi.VolumeContentSource_Volume{Volume: &csi.VolumeContentSource_VolumeSource{VolumeId: "x"}},
			}
		}, codes.NotFound, "not the id of a volume"},
		{func(r *request) {
			r.AccessibilityRequirements = &csi.TopologyRequirement{
				Requisite: []*csi.Topology{{Segments: map[string]string{"localpath.csi/node": "node2"}}},
			}
		}, codes.ResourceExhausted, "another node"},
	} {
		bad := createRequest("v")
		c.spoil(bad)
		_, err := d.CreateVolume(t.Context(), bad)
		wantCode(t, err, c.code, c.phrase)
		testenv.Must(t, pristine(d.Disks[0]))
	}
}

func TestHostileIDsReachNothing(t *testing.T) {
	d := daemon.Start(t, daemon.Options{})
	decoy := d.Dir + "/decoy"
	testenv.Write(t, decoy+"/keep", "precious")
	genuine := create(t, d, createRequest("v")).GetVolumeId()
	prefix := strings.TrimSuffix(genuine, "v")
	for _, id := range []string{
		decoy, "../decoy", "v", ".localpath", prefix + "../../../decoy", prefix, genuine + "\x00",
		strings.Repeat("x", 5000),
	} {
		_, err := d.NodePublishVolume(t.Context(), &csi.NodePublishVolumeRequest{
			VolumeId: id, TargetPath: d.Dir + "/target", VolumeCapability: mountCapability(),
			VolumeContext: map[string]string{"path": decoy},
		})
		wantCode(t, err, codes.NotFound, "localpath-csi volumes")
		_, err = d.DeleteVolume(t.Context(), &csi.DeleteVolumeRequest{VolumeId: id})
		testenv.Must(t, err)
	}
	testenv.WantFile(t, decoy+"/keep", "precious")
	testenv.Must(t, testenv.Holds(d.Disks[0], ".localpath", "v"))
	if _, err := os.Stat(d.Dir + "/target"); err == nil {
		t.Error("a target was left behind")
	}
}

func TestListingPagesOverEveryVolumeOnceWhileSomeAreDeleted(t *testing.T) {
	d := daemon.Start(t, daemon.Options{})
	var want, got []string
	for i := range 7 {
		want = append(want, create(t, d, createRequest(fmt.Sprint("v", i))).GetVolumeId())
	}
	for token, more := "", true; more; more = token != "" {
		page, err := d.ListVolumes(t.Context(), &csi.ListVolumesRequest{MaxEntries: 3, StartingToken: token})
		testenv.Must(t, err)
		for _, entry := range page.GetEntries() {
			got = append(got, entry.GetVolume().GetVolumeId())
		}
		_, err = d.DeleteVolume(t.Context(), &csi.DeleteVolumeRequest{VolumeId: got[len(got)-1]})
		testenv.Must(t, err)
		token = page.GetNextToken()
	}
	if slices.Sort(want); !slices.Equal(got, want) {
		t.Errorf("listed %q, want %q", got, want)
	}
}

func TestCapacityNeverKeepsASoftOrMisspeltClassFromCreate(t *testing.T) {
	d := daemon.Start(t, daemon.Options{})
	ask := func(parameters map[string]string, topology *csi.Topology) (available, largest int64) {
		response, err := d.GetCapacity(t.Context(),
			&csi.GetCapacityRequest{Parameters: parameters, AccessibleTopology: topology})
		testenv.Must(t, err)
		return response.GetAvailableCapacity(), response.GetMaximumVolumeSize().GetValue()
	}
	const petabyte = 1 << 50
	if available, largest := ask(nil, nil); available <= 0 || available > petabyte || largest < petabyte {
		t.Errorf("soft: %d available, largest %d", available, largest)
	}
	for _, name := range []string{"mdoe", "csi.storage.k8s.io/pvc/name"} {
		if available, largest := ask(map[string]string{name: "x"}, nil); min(available, largest) < petabyte {
			t.Errorf("with %s: %d available, largest %d", name, available, largest)
		}
	}
	if available, largest := ask(nil,
		&csi.Topology{Segments: map[string]string{"localpath.csi/node": "node2"}}); available+largest != 0 {
		t.Errorf("another node: %d available, largest %d", available, largest)
	}
}
