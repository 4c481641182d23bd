package metrics

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	driver "github.com/localpath-csi/localpath-csi/pkg/csi"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

type holdings struct{}

func (holdings) Disks() []engine.Disk {
	return []engine.Disk{
		{
			Path: "/a", Configured: true, Size: 1000, Free: 99, Reserved: 300, Room: 7, Volumes: 4, Purges: 2,
			Damage: []string{"one"},
		},
		{Path: "/old\xff", Size: 1000, Free: 100},
		{Path: "/gone", Configured: true, Offline: errors.New("gone")},
		{Path: "/ram", Configured: true, Unfit: errors.New("in memory")},
	}
}

func (holdings) List() []engine.Volume {
	of := func(name string, backend volume.Backend, bytes, inodes int64) engine.Volume {
		claim := volume.Claim{Namespace: "shop", Name: "db"}
		return engine.Volume{
			Volume: &volume.Volume{
				ID: "secret-id", Name: name, Size: 10, Backend: backend, Claim: claim,
			}, UsedBytes: bytes, UsedInodes: inodes,
		}
	}
	return []engine.Volume{
		of("soft", volume.Dir, 11, 3), of("soft", volume.Dir, 1, 1), of("hard", volume.Quota, 11, 3),
		of("new", volume.Dir, 0, 0),
	}
}

func scrape(t *testing.T, m *Metrics, want ...string) string {
	t.Helper()
	response := httptest.NewRecorder()
	m.Handler(func(*http.Request) bool { return true }).ServeHTTP(response,
		httptest.NewRequest(http.MethodGet, "/metrics", nil))
	page := response.Body.String()
	for _, line := range want {
		if !strings.Contains(page, "\nlocalpath_"+line+"\n") {
			t.Fatalf("no %s in:\n%s", line, page)
		}
	}
	return page
}

func TestDisksAndVolumes(t *testing.T) {
	const a, claim = `{disk="/a",node="n"} `, `{claim="db",claim_namespace="shop",node="n",persistentvolume=`
	page := scrape(t, New("n", holdings{}),
		"disk_size_bytes"+a+"1000", "disk_free_bytes"+a+"99", "disk_reserved_bytes"+a+"300",
		"disk_reservable_bytes"+a+"7",
		"disk_volumes"+a+"4", "disk_pending_purges"+a+"2", "disk_damaged_records"+a+"1", "disk_nearly_full"+a+"1",
		`disk_state{disk="/a",node="n",state="online"} 1`, `disk_state{disk="/a",node="n",state="offline"} 0`,
		`disk_state{disk="/gone",node="n",state="offline"} 1`,
		"disk_state{disk=\"/old\uFFFD\",node=\"n\",state=\"draining\"} 1",
		`disk_state{disk="/ram",node="n",state="unfit"} 1`, `disk_state{disk="/ram",node="n",state="online"} 0`,
		"disk_nearly_full{disk=\"/old\uFFFD\",node=\"n\"} 0",
		"volume_used_bytes"+claim+`"soft"} 11`, "volume_used_inodes"+claim+`"soft"} 3`, "volume_size_bytes"+claim+
			`"new"} 10`,
		"volume_over_size"+claim+`"soft"} 1`, "volume_over_size"+claim+`"hard"} 0`)
	for _, unwanted := range []string{"secret-id", `free_bytes{disk="/gone"`, "used_bytes" + claim + `"new"`} {
		if strings.Contains(page, unwanted) {
			t.Errorf("the page has %s", unwanted)
		}
	}
}

func strangersPage(m *Metrics) string {
	response := httptest.NewRecorder()
	m.Handler(func(*http.Request) bool { return false }).
		ServeHTTP(response, httptest.NewRequest(http.MethodGet, "/", nil))
	return response.Body.String()
}

func TestAStrangerSeesDisksAndNoClaim(t *testing.T) {
	page := strangersPage(New("n", holdings{}))
	if strings.Contains(page, "shop") || strings.Contains(page, "localpath_volume_") ||
		!strings.Contains(page, "\nlocalpath_disk_free_bytes{") ||
		!strings.Contains(page, `claims_hidden{node="n"} 1`) {
		t.Errorf("got:\n%s", page)
	}
}

func standbys() map[volume.Claim]nodeapi.Standby {
	return map[volume.Claim]nodeapi.Standby{
		{Namespace: "shop", Name: "db"}: {
			MaxAgeSeconds: 60, Instant: time.Now(), AgeSeconds: 90.5, Late: true, Stopped: true,
			RoundSeconds: 2, PausedSeconds: 0.25, SentBytes: 4096,
		},
		{Namespace: "shop", Name: "new"}: {MaxAgeSeconds: 5},
	}
}

func TestStandbysAreHiddenAndHaveNoAgeWithoutACopy(t *testing.T) {
	m := New("n", holdings{}, Standbys(standbys))
	const db, fresh = `{claim="db",claim_namespace="shop",node="n"} `, `{claim="new",claim_namespace="shop",node="n"} `
	page := scrape(t, m, "standby_age_seconds"+db+"90.5", "standby_max_age_seconds"+db+"60", "standby_whole"+db+"1",
		"standby_late"+db+"1", "standby_pods_stopped"+db+"1", "standby_duration_seconds"+db+"2",
		"standby_paused_seconds"+db+"0.25", "standby_sent_bytes"+db+"4096", "standby_whole"+fresh+"0")
	if strings.Contains(page, "standby_age_seconds"+fresh) || strings.Contains(page, "standby_sent_bytes"+fresh) {
		t.Errorf("a claim with no copy has an age or a round:\n%s", page)
	}
	if strings.Contains(strangersPage(m), "localpath_standby_") {
		t.Error("a stranger sees the standbys")
	}
}

func TestCallsCountWithTheCodeThatTheCallerGets(t *testing.T) {
	countCalls(t, New("n", holdings{}))
}

func countCalls(t *testing.T, m *Metrics) {
	server := driver.NewResizerServer(func(_ context.Context, id volume.ID, _ int64) error {
		if id == "bug" {
			panic("a bug")
		}
		return map[volume.ID]error{"large": volume.ErrOutOfRange, "away": volume.ErrOffline}[id]
	}, "test", m.CountCalls)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	testenv.Must(t, err)
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()
	conn, err := grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	testenv.Must(t, err)
	defer conn.Close()

	for id, want := range map[string]codes.Code{
		"fits": codes.OK, "large": codes.OutOfRange, "away": codes.Unavailable, "bug": codes.Internal,
		"": codes.InvalidArgument,
	} {
		response, err := csi.NewControllerClient(conn).ControllerExpandVolume(t.Context(),
			&csi.ControllerExpandVolumeRequest{VolumeId: id, CapacityRange: &csi.CapacityRange{RequiredBytes: 42}})
		if status.Code(err) != want ||
			(err == nil && (response.GetCapacityBytes() != 42 || !response.GetNodeExpansionRequired())) {
			t.Errorf("%q: got %v and %v, want %v", id, response, err, want)
		}
		scrape(t, m, `calls_total{code="`+want.String()+`",method="ControllerExpandVolume",node="n"} 1`)
	}
	scrape(t, m, `call_duration_seconds_count{method="ControllerExpandVolume",node="n"} 5`)
}

func TestAlertsAndManualNameRealMetrics(t *testing.T) {
	m := New("n", holdings{}, Standbys(standbys))
	countCalls(t, m)
	page := scrape(t, m) + strangersPage(m)
	for _, file := range []string{"../../../deploy/alerts.yaml", "../../../docs/monitoring.md"} {
		text, err := os.ReadFile(file)
		testenv.Must(t, err)
		for _, name := range regexp.MustCompile(`localpath_\w+`).FindAllString(string(text), -1) {
			ofHistory := strings.HasPrefix(name, "localpath_backup_") || strings.HasPrefix(name, "localpath_snapshot_")
			if !ofHistory && !strings.Contains(page, "# TYPE "+name+" ") { // package history checks its own
				t.Errorf("%s names %s, which is not served", file, name)
			}
		}
	}
}
