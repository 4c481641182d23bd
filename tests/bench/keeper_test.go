//go:build bench

package bench

import (
	"crypto/rand"
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/backup"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/restic/storage"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/s3test"
)

// keeper backs one folder up to a repository of its own.
type keeper interface {
	backUp()
	backUpAndPrune() // which keeps only that backup
	restore(to string)
	storedBytes() int64
}

// bucket is a new prefix on a server.
type bucket struct {
	b      *testing.B
	config storage.Config
}

// startServer gives a benchmark its own, so that it disturbs no other.
func startServer(b *testing.B) *s3test.Server {
	return s3test.StartWith(b, s3test.Options{Dir: scratch(b)})
}

func newBucket(b *testing.B, s *s3test.Server) bucket { return bucket{b, s.Config(rand.Text())} }

func (k bucket) storedBytes() (total int64) {
	s, err := storage.Open(k.b.Context(), k.config, "/")
	check(k.b, err)
	check(k.b, s.List(k.b.Context(), "", func(_ string, size int64) error {
		total += size
		return nil
	}))
	return total
}

type resticKeeper struct {
	bucket
	source string
}

func newResticKeeper(b *testing.B, server *s3test.Server, source string) keeper {
	k := resticKeeper{newBucket(b, server), source}
	k.run("init")
	return k
}

func (k resticKeeper) run(args ...string) { s3test.Restic(k.b, k.config, "", args...) }
func (k resticKeeper) backUp()            { k.run("backup", "--quiet", k.source) }
func (k resticKeeper) restore(to string)  { k.run("restore", "--quiet", "latest", "--target", to) }

func (k resticKeeper) backUpAndPrune() {
	k.backUp()
	k.run("forget", "--quiet", "--keep-last", "1", "--prune")
}

type ourKeeper struct {
	bucket
	client  backup.Client
	member  backup.Member
	history string
	last    volume.Point
}

func openDir(b *testing.B, path string) *linux.Dir {
	dir, err := linux.OpenDir(path, nil)
	check(b, err)
	b.Cleanup(dir.Close)
	return dir
}

func newOurKeeper(b *testing.B, server *s3test.Server, source string) keeper {
	k := &ourKeeper{bucket: newBucket(b, server), history: scratch(b)}
	k.client = backup.Client{Keeping: volume.Backups, Remote: k.config, Cluster: "bench"}
	k.member = backup.Member{
		Repository: backup.Repository{Claim: volume.Claim{Namespace: "ns", Name: "db"}, History: openDir(b, k.history)},
		Place:      tree.Place{Dir: openDir(b, source)}, Like: volume.Point{Line: "pv", Size: 10 << 30},
	}
	return k
}

func (k *ourKeeper) backUp() {
	ctx := k.b.Context()
	capture, err := k.client.StartCapture(ctx, []backup.Member{k.member}, false)
	check(k.b, err)
	defer capture.Close()
	for exact := false; !exact; { // as for a volume that is mounted and quiet
		exact, err = capture.Pass(ctx, mirror.Live)
		check(k.b, err)
	}
	points, _, err := capture.Commit(ctx)
	check(k.b, err)
	check(k.b, capture.Prune(ctx))
	k.last = points[0]
}

func (k *ourKeeper) backUpAndPrune() {
	keep, err := volume.ParseRetention("1y")
	stamp, old := filepath.Join(k.history, "backup.pruned"), time.Now().Add(-48*time.Hour)
	check(k.b, errors.Join(err, os.Chtimes(stamp, old, old)))
	k.member.Keep = keep
	k.backUp()
}

func (k *ourKeeper) restore(to string) {
	check(k.b, k.client.Restore(k.b.Context(), k.member.Repository, k.last.ID, tree.Place{Dir: openDir(k.b, to)}, nil))
}
