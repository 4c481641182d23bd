// Package s3test gives tests a real S3 server, SeaweedFS, and runs stock restic on what they put there.
package s3test

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	mathrand "math/rand/v2"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"

	"github.com/localpath-csi/localpath-csi/pkg/restic/storage"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

const (
	Bucket   = "backups"
	Password = "the tests' password"
	region   = "us-east-1"
)

// ErrMissing says that a program is not installed.
var ErrMissing = errors.New("run 'tests/lab/setup backup'")

// Options say where a server runs.
type Options struct {
	// Address is the IP or IP:PORT of its S3 port, which this process must reach too. The default is loopback.
	// The store behind it listens on loopback.
	Address string
	// Prefix goes before its command, as in ip netns exec NAME. It must become that command, and not fork it.
	Prefix []string
	// Dir is where its folder is made. The default is os.TempDir.
	Dir string
}

// Server is a SeaweedFS with the bucket Bucket, which it serves only to those who have the keys.
type Server struct {
	Address              string // IP:PORT
	AccessKey, SecretKey string

	t   testing.TB // nil unless it belongs to one test
	dir string
	// The gateway is a process of its own, since the store takes no writes for 15 seconds after it starts.
	store, gateway *process
}

// Start gives a test a server of its own, which it may stop.
func Start(t testing.TB) *Server {
	t.Helper()
	return StartWith(t, Options{})
}

// StartWith is Start with options.
func StartWith(t testing.TB, options Options) *Server {
	t.Helper()
	s, err := New(options)
	must(t, err)
	s.t = t
	t.Cleanup(s.Close)
	return s
}

var shared struct {
	once   sync.Once
	server *Server
	err    error
}

// Shared gives the one server of this process, and starts it at the first call. Tests keep to prefixes of their own,
// and do not stop it. TestMain defers CloseShared.
func Shared(t testing.TB) *Server {
	t.Helper()
	shared.once.Do(func() { shared.server, shared.err = New(Options{}) })
	must(t, shared.err)
	return shared.server
}

// CloseShared closes the server of Shared, if it was started.
func CloseShared() {
	if shared.server != nil {
		shared.server.Close()
	}
}

func must(t testing.TB, err error) {
	t.Helper()
	if errors.Is(err, ErrMissing) {
		testenv.Missing(t, err.Error())
	}
	testenv.Must(t, err)
}

// program also looks where the lab installs, so that a plain go test finds it.
func program(name string) (string, error) {
	home, _ := os.UserHomeDir()
	cache := cmp.Or(os.Getenv("XDG_CACHE_HOME"), filepath.Join(home, ".cache"))
	for _, candidate := range []string{filepath.Join(cache, "localpath-csi/bin", name), name} {
		if found, err := exec.LookPath(candidate); err == nil {
			return found, nil
		}
	}
	return "", fmt.Errorf("needs %s: %w", name, ErrMissing)
}

// New starts a server that outlasts any one test. The caller closes it.
func New(options Options) (s *Server, err error) {
	weed, err := program("weed")
	if err != nil {
		return nil, err
	}
	for range 3 { // another process may take a port first
		s = &Server{AccessKey: rand.Text(), SecretKey: rand.Text()}
		if err = s.prepare(weed, options); err == nil {
			err = s.store.start()
		}
		if err == nil {
			err = s.startGateway()
		}
		if err == nil {
			return s, nil
		}
		if s.Close(); !strings.Contains(err.Error(), "address already in use") {
			break
		}
	}
	return nil, err
}

func (s *Server) prepare(weed string, options Options) (err error) {
	if s.dir, err = os.MkdirTemp(options.Dir, "s3test"); err != nil {
		return err
	}
	ports, err := freePorts(8)
	if err != nil {
		return err
	}
	host, port, err := net.SplitHostPort(options.Address)
	if err != nil {
		host, port = cmp.Or(options.Address, "127.0.0.1"), ports[7]
	}
	s.Address = net.JoinHostPort(host, port)
	command := func(args ...string) []string {
		return slices.Concat(options.Prefix, []string{weed, "-logtostderr"}, args)
	}
	socket := func(part, port string) string { return "/tmp/seaweedfs-" + part + "-grpc-" + port + ".sock" }
	s.store = &process{dir: s.dir, log: "store.log", command: command("server", "-dir=.", "-ip=127.0.0.1",
		"-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=1024", "-volume.max=200",
		"-volume.minFreeSpace=100MiB", "-filer", "-filer.localSocket=filer.sock")}
	for i, part := range []string{"master", "volume", "filer"} {
		s.store.command = append(s.store.command, "-"+part+".port="+ports[i], "-"+part+".port.grpc="+ports[3+i])
		s.store.sockets = append(s.store.sockets, socket(part, ports[3+i]))
	}
	s.gateway = &process{dir: s.dir, log: "gateway.log", sockets: []string{socket("s3", ports[6])}}
	s.gateway.command = command("s3", "-filer=127.0.0.1:"+ports[2]+"."+ports[5], "-config=s3.json", "-iam=false",
		"-ip.bind="+host, "-port="+port, "-port.grpc="+ports[6], "-port.iceberg=0", "-localSocket=s3.sock")
	// The tests' keys cannot make a bucket, as an administrator's would by writing to it.
	identities := fmt.Sprintf(`{"identities": [
		{"name": "admin", "credentials": [{"accessKey": "admin", "secretKey": %[2]q}], "actions": ["Admin"]},
		{"name": "tests", "credentials": [{"accessKey": %[1]q, "secretKey": %[2]q}],
		 "actions": ["Read", "Write", "List"]}]}`, s.AccessKey, s.SecretKey)
	return os.WriteFile(filepath.Join(s.dir, "s3.json"), []byte(identities), 0o600)
}

// freePorts takes them from below the range that outgoing connections use, so that they stay free over a Restart.
func freePorts(count int) (ports []string, err error) {
	for try := 0; len(ports) < count; try++ {
		if try == 1000 {
			return nil, fmt.Errorf("found no free port: %w", err)
		}
		port := strconv.Itoa(20000 + mathrand.N(10000))
		var listener net.Listener
		if listener, err = net.Listen("tcp", "127.0.0.1:"+port); err == nil {
			defer listener.Close()
			ports = append(ports, port)
		}
	}
	return ports, nil
}

func (s *Server) startGateway() error {
	if err := s.gateway.start(); err != nil {
		return err
	}
	for deadline := time.Now().Add(2 * time.Minute); ; {
		err := s.ready()
		if err == nil {
			return nil
		}
		select {
		case <-time.After(20 * time.Millisecond):
			if time.Now().Before(deadline) {
				continue
			}
		case <-s.store.ended:
		case <-s.gateway.ended:
		}
		return fmt.Errorf("SeaweedFS did not start: %w\n%s\n%s", err, s.store.lastWords(), s.gateway.lastWords())
	}
}

// ready makes the bucket, and sees that a file can be written.
func (s *Server) ready() error {
	ctx, cancel := context.WithTimeout(context.Background(), 20*time.Second)
	defer cancel()
	connection, err := net.DialTimeout("tcp", s.Address, time.Second)
	if err != nil {
		return err
	}
	connection.Close()
	client, err := minio.New(s.Address, &minio.Options{
		Creds: credentials.NewStaticV4("admin", s.SecretKey, ""), Region: region, MaxRetries: 1,
		Transport: &http.Transport{DisableKeepAlives: true},
	})
	if err != nil {
		return err
	}
	made := client.MakeBucket(ctx, Bucket, minio.MakeBucketOptions{})
	for range 2 { // the store's wait holds up all writes but the first
		_, err = client.PutObject(ctx, Bucket, ".ready", strings.NewReader("x"), 1, minio.PutObjectOptions{})
		if err != nil {
			return errors.Join(made, err)
		}
	}
	return client.RemoveObject(ctx, Bucket, ".ready", minio.RemoveObjectOptions{})
}

// Stop kills the process that answers at Address, which breaks its connections. The files stay.
func (s *Server) Stop() { s.gateway.kill() }

// Restart brings the server back with its files and its address. A failure ends its test, or panics if it has none.
func (s *Server) Restart() {
	s.Stop()
	if err := s.startGateway(); s.t != nil {
		s.t.Helper()
		testenv.Must(s.t, err)
	} else if err != nil {
		panic(err)
	}
}

// Close stops the server, and removes its files.
func (s *Server) Close() {
	s.gateway.kill()
	s.store.kill()
	_ = os.RemoveAll(s.dir)
}

// Config leads to a prefix of the bucket.
func (s *Server) Config(prefix string) storage.Config {
	return storage.Config{
		Repository: "s3:http://" + path.Join(s.Address, Bucket, prefix),
		Password:   Password, AccessKey: s.AccessKey, SecretKey: s.SecretKey, Region: region,
	}
}

// Secret is Config as the data of the Secret.
func (s *Server) Secret(prefix string) map[string]string { return variables(s.Config(prefix)) }

func variables(c storage.Config) map[string]string {
	return map[string]string{
		"RESTIC_REPOSITORY": c.Repository, "RESTIC_PASSWORD": c.Password, "AWS_DEFAULT_REGION": c.Region,
		"AWS_ACCESS_KEY_ID": c.AccessKey, "AWS_SECRET_ACCESS_KEY": c.SecretKey,
	}
}
