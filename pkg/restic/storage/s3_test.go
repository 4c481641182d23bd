package storage_test

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/restic/storage"
	"github.com/localpath-csi/localpath-csi/tests/s3test"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

const shortLimit = time.Second

func TestOpenTellsTheCausesApart(t *testing.T) {
	t.Parallel()
	s, secure := s3test.Shared(t), newProxy(t, true).config
	closed := httptest.NewServer(nil)
	closed.Close()
	replace := func(from, to string) func(*storage.Config) {
		return func(c *storage.Config) { c.Repository = strings.Replace(c.Repository, from, to, 1) }
	}
	for want, change := range map[string]func(*storage.Config){
		"is unreachable":                       replace("http://"+s.Address, closed.URL),
		"bucket absent does not exist":         replace(s3test.Bucket, "absent"),
		"does not speak TLS":                   replace("http:", "https:"),
		"refuses the keys (InvalidAccessKeyId": func(c *storage.Config) { c.AccessKey = "wrong" },
		"refuses the keys (Signature":          func(c *storage.Config) { c.SecretKey = "wrong" },
		"needs keys":                           func(c *storage.Config) { c.SecretKey = "" },
		"is not trusted":                       func(c *storage.Config) { c.Repository = secure.Repository },
		"speaks only TLS": func(c *storage.Config) {
			c.Repository = strings.Replace(secure.Repository, "https:", "http:", 1)
		},
	} {
		for _, region := range []string{"", "us-east-1"} {
			c := s.Config("prefix")
			c.Region = region
			change(&c)
			_, err := storage.Open(t.Context(), c, "/")
			wantFailure(t, err, want)
		}
	}
}

func TestKeysNeedNoRightsOutsideThePrefix(t *testing.T) {
	t.Parallel()
	p := newProxy(t, false)
	prefix := p.config.Repository[strings.LastIndex(p.config.Repository, "/")+1:] + "/"
	p.set(func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if !strings.Contains(r.URL.Path+r.URL.Query().Get("prefix"), prefix) {
			refuse(http.StatusForbidden, "AccessDenied", "")(w, r, server)
			return
		}
		if r.Method == http.MethodPut &&
			(r.Header.Get("Content-Md5") == "" || r.Header.Get("X-Amz-Content-Sha256") != "UNSIGNED-PAYLOAD") {
			t.Errorf("an upload has the headers %v", r.Header)
		}
		server.ServeHTTP(w, r)
	})
	p.config.Region = ""
	testenv.Must(t, open(t, p.config).Put(t.Context(), "file", []byte("a")))
}

func TestNoFailureReadsAsNoBackups(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		fault fault
		want  string
	}{
		"an ingress with no route": {page(http.StatusNotFound, "404 page not found"), "as an S3 server"},
		"a bucket that went":       {refuse(http.StatusNotFound, "NoSuchBucket", ""), "does not exist"},
		"keys that are repeated": {
			refuse(http.StatusForbidden, "AccessDenied", "not "+s3test.Shared(t).AccessKey), "(AccessDenied: not ***)",
		},
		"endless throttling": {refuse(http.StatusServiceUnavailable, "SlowDown", ""), "keeps throttling"},
		"a bad gateway":      {page(http.StatusBadGateway, ""), "status 502"},
		"a hung server": {
			func(_ http.ResponseWriter, r *http.Request, _ http.Handler) {
				_, _ = io.Copy(io.Discard, r.Body)
				<-r.Context().Done()
			}, "stopped answering",
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p, ctx := newProxy(t, false), t.Context()
			store := openImpatiently(t, p)
			p.set(c.fault)
			_, err := store.Get(ctx, "config", 10)
			wantFailure(t, err, c.want)
			wantFailure(t, store.List(ctx, "snapshots", nil), c.want)
			wantFailure(t, store.Put(ctx, "config", []byte("a")), c.want)
			_, err = storage.OpenImpatiently(ctx, p.config, shortLimit)
			wantFailure(t, err, c.want)
		})
	}
}

// openImpatiently tries again, since a busy machine may miss so short a limit.
func openImpatiently(t *testing.T, p *proxy) (store storage.Storage) {
	t.Helper()
	testenv.Eventually(t, func() (err error) {
		store, err = storage.OpenImpatiently(t.Context(), p.config, shortLimit)
		return err
	})
	return store
}

func TestAWebPageIsNoEmptyBucket(t *testing.T) {
	t.Parallel()
	p := newProxy(t, false)
	p.set(page(http.StatusOK, "<html><body>Sign in</body></html>"))
	for _, p.config.Region = range []string{"", "us-east-1"} {
		_, err := storage.Open(t.Context(), p.config, "/")
		wantFailure(t, err, "as an S3 server")
	}
}

func TestASlowLinkWorksAndAStalledOneFails(t *testing.T) {
	t.Parallel()
	p, data := newProxy(t, false), random(100_000)
	store := openImpatiently(t, p)
	p.set(func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if r.Method == http.MethodPut {
			time.Sleep(2 * shortLimit) // while all of it waits in the socket
		}
		for part := range slices.Chunk(recorded(w, r, server), 5000) {
			time.Sleep(shortLimit / 10)
			send(w, part)
		}
	})
	testenv.Must(t, store.Put(t.Context(), "file", data))
	if got, err := store.Get(t.Context(), "file", 1<<20); err != nil || !bytes.Equal(got, data) {
		t.Errorf("got %d bytes: %v", len(got), err)
	}
	p.set(func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		send(w, recorded(w, r, server)[:10])
		<-r.Context().Done()
	})
	wantFailure(t, store.ReadAt(t.Context(), "file", data, 0), "stopped answering")
}

func TestAListingThatIsCancelledIsNotComplete(t *testing.T) {
	t.Parallel()
	p := newProxy(t, false)
	p.pageSize.Store(1)
	store := open(t, p.config)
	for _, name := range []string{"a", "b"} {
		testenv.Must(t, store.Put(t.Context(), name, nil))
	}
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	wantError(t, store.List(ctx, "", func(string, int64) error { cancel(); return nil }), context.Canceled)
}
