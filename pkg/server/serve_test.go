package server

import (
	"context"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"testing"

	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func TestOnlyADeadSocketIsReplaced(t *testing.T) {
	dir := testenv.TempDir(t)
	testenv.Must(t, os.WriteFile(dir+"/file", []byte("mine"), 0o600))
	live, err := net.ListenUnix("unix", &net.UnixAddr{Name: dir + "/socket"})
	testenv.Must(t, err)
	for name, want := range map[string]string{"/file": "is not a socket", "/socket": "another process serves"} {
		if _, err := ListenUnix(t.Context(), dir+name); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", name, err, want)
		}
	}
	testenv.WantFile(t, dir+"/file", "mine")
	live.SetUnlinkOnClose(false)
	testenv.Must(t, live.Close())
	next, err := ListenUnix(t.Context(), dir+"/socket")
	testenv.Must(t, err)
	testenv.Must(t, next.Close())
}

func TestThePortReadsOnlySmallRequests(t *testing.T) {
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	testenv.Must(t, err)
	read := make(chan int64, 1)
	web := &http.Server{Handler: http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		n, _ := io.Copy(io.Discard, r.Body)
		read <- n
	})}
	ctx, stop := context.WithCancel(t.Context())
	served := make(chan error, 1)
	go func() { served <- serveHTTP(ctx, listener, web) }()

	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+listener.Addr().String(),
		strings.NewReader(strings.Repeat("x", 2*maxRequestBytes)))
	testenv.Must(t, err)
	if response, err := http.DefaultClient.Do(request); err == nil { // the server may hang up first
		testenv.Must(t, response.Body.Close())
	}
	if n := <-read; n != maxRequestBytes {
		t.Errorf("the handler read %d bytes", n)
	}
	stop()
	testenv.Must(t, <-served)
}
