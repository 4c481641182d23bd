package storage

import (
	"bufio"
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	"net"
	"net/http"
	"sync"
	"time"
)

// slowestUpload is in bytes a second, for one of several uploads that share a slow link.
const slowestUpload = 20_000

var (
	errSilent = errors.New("it has stopped answering")
	errNotS3  = errors.New("the answer is not S3's")
)

// transport ends a request in which nothing moves, however slow the link is, and refuses answers that are not S3's.
type transport struct {
	next    http.RoundTripper
	silence time.Duration
}

func newTransport(ca string, silence time.Duration) (http.RoundTripper, error) {
	config := &tls.Config{MinVersion: tls.VersionTLS12}
	if ca != "" {
		var err error
		if config.RootCAs, err = x509.SystemCertPool(); err != nil {
			config.RootCAs = x509.NewCertPool()
		}
		if !config.RootCAs.AppendCertsFromPEM([]byte(ca)) {
			return nil, errBadCA
		}
	}
	return &transport{silence: silence, next: &http.Transport{
		Proxy:               http.ProxyFromEnvironment,
		DialContext:         (&net.Dialer{Timeout: 15 * time.Second}).DialContext,
		TLSClientConfig:     config,
		MaxIdleConnsPerHost: 16,
		IdleConnTimeout:     30 * time.Second,
		DisableCompression:  true,
	}}, nil
}

func (t *transport) RoundTrip(request *http.Request) (*http.Response, error) {
	ctx, cancel := context.WithCancelCause(request.Context())
	timer := time.AfterFunc(t.silence, func() { cancel(errSilent) })
	end := func() { timer.Stop(); cancel(nil) }
	request = request.WithContext(ctx)
	if request.Body != nil {
		// What has been read may still wait in the socket's buffer, which holds up to 4 MiB.
		var sent int
		request.Body = &watched{ReadCloser: request.Body, end: func() {}, moved: func(n int) {
			sent = min(sent+n, 4<<20)
			timer.Reset(t.silence + time.Duration(sent)*time.Second/slowestUpload)
		}}
	}
	response, err := t.next.RoundTrip(request)
	if err != nil {
		end()
		return nil, err
	}
	timer.Reset(t.silence)
	response.Body = &watched{ReadCloser: response.Body, end: end, moved: func(int) { timer.Reset(t.silence) }}
	if err := checkAnswer(request, response); err != nil {
		_ = response.Body.Close()
		return nil, err
	}
	return response, nil
}

// checkAnswer keeps the pages of a proxy or a web server from reading as "no backups". The client takes any 404 for
// a missing file, and any well-formed page for an empty list.
func checkAnswer(request *http.Request, response *http.Response) error {
	var wanted string
	switch {
	case response.StatusCode == http.StatusNotFound:
		wanted = "<Code>"
	case response.StatusCode == http.StatusOK && request.URL.Query().Has("list-type"):
		wanted = "<List"
	case response.StatusCode == http.StatusOK && request.URL.Query().Has("location"):
		wanted = "Location"
	default:
		return nil
	}
	buffered := bufio.NewReader(response.Body)
	start, err := buffered.Peek(buffered.Size())
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	if !bytes.Contains(start, []byte(wanted)) {
		return errNotS3
	}
	response.Body = struct {
		io.Reader
		io.Closer
	}{buffered, response.Body}
	return nil
}

type watched struct {
	io.ReadCloser
	moved func(n int)
	end   func()
}

func (w *watched) Read(into []byte) (int, error) {
	n, err := w.ReadCloser.Read(into)
	if n > 0 {
		w.moved(n)
	}
	return n, err
}

func (w *watched) Close() error {
	defer w.end()
	return w.ReadCloser.Close()
}

// loan reads a caller's bytes until it ends. net/http may go on reading a body after the answer has come.
type loan struct {
	mutex sync.Mutex
	data  []byte
}

func (l *loan) Read(into []byte) (int, error) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	if len(l.data) == 0 {
		return 0, io.EOF
	}
	n := copy(into, l.data)
	l.data = l.data[n:]
	return n, nil
}

func (l *loan) end() {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	l.data = nil
}
