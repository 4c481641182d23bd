//go:build e2e

package e2e

import (
	"context"
	"encoding/json"
	"maps"
	"strings"
	"sync"
	"testing"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/backup"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/restic/storage"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/harness"
	"github.com/localpath-csi/localpath-csi/tests/s3test"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

const bucketPrefix = "clusters/e2e"

var (
	startBucket = sync.OnceValues(func() (*s3test.Server, error) { return s3test.New(s3test.Options{}) })
	exposed     struct {
		sync.Mutex
		address string
	}
)

// warmBucket starts the server early, since that takes a while. The first test that needs it reports a failure.
func warmBucket() (stop func()) {
	go func() { _, _ = startBucket() }()
	return func() {
		if server, err := startBucket(); err == nil {
			server.Close()
		}
	}
}

// bucket is where all tests' backups go, each under its own namespace.
type bucket struct {
	t      *testing.T
	s      *harness.Scenario
	config storage.Config    // for this process
	secret map[string]string // for the cluster
}

// useBucket applies the Secret. A test that changes or deletes that runs alone.
func useBucket(t *testing.T, s *harness.Scenario) bucket {
	t.Helper()
	s.NeedLab("its pods must reach a server of the tests")
	server, err := startBucket()
	s.Must(err)
	exposed.Lock()
	defer exposed.Unlock()
	if exposed.address == "" {
		exposed.address = s.Expose(server.Address).Addr().String()
	}
	b := bucket{t, s, server.Config(bucketPrefix), server.Secret(bucketPrefix)}
	b.secret["RESTIC_REPOSITORY"] = strings.Replace(b.config.Repository, server.Address, exposed.address, 1)
	b.applySecret(nil)
	return b
}

func (b bucket) applySecret(changes map[string]string) {
	data := maps.Clone(b.secret)
	maps.Copy(data, changes)
	manifest, err := json.Marshal(map[string]any{
		"apiVersion": "v1", "kind": "Secret", "stringData": data,
		"metadata": map[string]string{"name": v1alpha1.BackupSecret, "namespace": harness.DriverNamespace},
	})
	b.s.Must(err)
	b.s.Must(b.s.Apply(string(manifest)))
}

func (b bucket) restic(claim string, args ...string) string {
	b.t.Helper()
	return s3test.Restic(b.t, b.config, b.s.Namespace+"/"+claim, args...)
}

// backUpElsewhere stores a backup with one file, as another cluster would of a claim of 1Gi.
func (b bucket) backUpElsewhere(claim, content string) {
	b.t.Helper()
	ctx, open := context.Background(), func(path string) *linux.Dir {
		dir, err := linux.OpenDir(path, nil)
		b.s.Must(err)
		b.t.Cleanup(dir.Close)
		return dir
	}
	source := b.t.TempDir()
	testenv.Write(b.t, source+"/file", content)
	client := backup.Client{Keeping: volume.Backups, Remote: b.config, Cluster: "another"}
	capture, err := client.StartCapture(ctx, []backup.Member{{
		Repository: backup.Repository{
			Claim: volume.Claim{Namespace: b.s.Namespace, Name: claim}, History: open(b.t.TempDir()),
		},
		Place: tree.Place{Dir: open(source)}, Reserve: func(int64, bool) error { return nil },
		Like: volume.Point{Volume: "pvc-elsewhere", Line: "pvc-elsewhere", Size: 1 << 30},
	}}, false)
	b.s.Must(err)
	defer capture.Close()
	_, err = capture.Pass(ctx, mirror.Idle)
	b.s.Must(err)
	_, _, err = capture.Commit(ctx)
	b.s.Must(err)
}

// localpath runs a command of the plugin in the scenario's namespace.
func localpath(s *harness.Scenario, args ...string) string {
	out, err := tryLocalpath(s, args...)
	s.Must(err)
	return out
}

func tryLocalpath(s *harness.Scenario, args ...string) (string, error) {
	return s.Plugin(append(args, "--namespace", s.Namespace, "--node-timeout=30s")...)
}

// points gives the items of `backup`, `backups` and their like.
func points(s *harness.Scenario, args ...string) []volume.Point {
	var printed struct{ Items []volume.Point }
	s.Must(json.Unmarshal([]byte(localpath(s, append(args, "--output=json")...)), &printed))
	return printed.Items
}
