package storage_test

import (
	"crypto/rand"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/minio/minio-go/v7/pkg/signer"

	"github.com/localpath-csi/localpath-csi/pkg/restic/storage"
	"github.com/localpath-csi/localpath-csi/tests/s3test"
)

// fault answers a request in the server's place, or passes it on.
type fault func(w http.ResponseWriter, r *http.Request, server http.Handler)

// proxy stands before the shared server, and signs anew what it passes on.
type proxy struct {
	config   storage.Config
	fault    atomic.Pointer[fault]
	pageSize atomic.Int64
	noRanges atomic.Bool
}

func newProxy(t *testing.T, secure bool) *proxy {
	s, quiet := s3test.Shared(t), log.New(io.Discard, "", 0)
	p := &proxy{config: s.Config(rand.Text())}
	server := &httputil.ReverseProxy{ErrorLog: quiet, Rewrite: func(r *httputil.ProxyRequest) {
		r.Out.URL.Scheme, r.Out.URL.Host, r.Out.Host = "http", s.Address, s.Address
		if query := r.Out.URL.Query(); query.Has("list-type") && p.pageSize.Load() > 0 {
			query.Set("max-keys", fmt.Sprint(p.pageSize.Load()))
			r.Out.URL.RawQuery = query.Encode()
		}
		if p.noRanges.Load() {
			r.Out.Header.Del("Range")
		}
		r.Out = signer.SignV4(*r.Out, s.AccessKey, s.SecretKey, "", "us-east-1")
	}}
	p.set(func(w http.ResponseWriter, r *http.Request, server http.Handler) { server.ServeHTTP(w, r) })
	front := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		(*p.fault.Load())(w, r, server)
	}))
	if front.Config.ErrorLog = quiet; secure {
		front.StartTLS()
		p.config.CA = string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: front.Certificate().Raw}))
	} else {
		front.Start()
	}
	t.Cleanup(front.Close)
	p.config.Repository = strings.Replace(p.config.Repository, "http://"+s.Address, front.URL, 1)
	return p
}

func (p *proxy) set(f fault) { p.fault.Store(&f) }

func page(status int, body string) fault {
	return func(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
		w.WriteHeader(status)
		fmt.Fprint(w, body)
	}
}

func refuse(status int, code, message string) fault {
	return page(status, "<Error><Code>"+code+"</Code><Message>"+message+"</Message></Error>")
}

// recorded is the server's whole answer, of which only the head has been sent on.
func recorded(w http.ResponseWriter, r *http.Request, server http.Handler) []byte {
	answer := httptest.NewRecorder()
	server.ServeHTTP(answer, r)
	maps.Copy(w.Header(), answer.Header())
	w.WriteHeader(answer.Code)
	return answer.Body.Bytes()
}

func send(w http.ResponseWriter, data []byte) {
	_, _ = w.Write(data)
	_ = http.NewResponseController(w).Flush()
}

func throttle() fault {
	var requests atomic.Int64
	return func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		switch requests.Add(1) % 6 {
		case 1:
			refuse(http.StatusServiceUnavailable, "SlowDown", "")(w, r, server)
		case 4:
			page(http.StatusTooManyRequests, "")(w, r, server)
		default:
			server.ServeHTTP(w, r)
		}
	}
}

func breakBodies() fault {
	var requests atomic.Int64
	return func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		switch {
		case requests.Add(1)%3 != 0:
			server.ServeHTTP(w, r)
			return
		case r.Method == http.MethodPut:
			_, _ = io.CopyN(io.Discard, r.Body, r.ContentLength/2)
		default:
			body := recorded(w, r, server)
			send(w, body[:len(body)/2])
		}
		panic(http.ErrAbortHandler)
	}
}
