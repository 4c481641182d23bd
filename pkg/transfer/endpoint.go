// Package transfer carries requests and streams between node plugins, over mutual TLS.
//
// There is no certificate authority. Each plugin makes a key when it starts, and the others pin the fingerprint that a
// Directory gives for its node. One connection carries the server's welcome, a request, its answer, and then perhaps a
// stream.
package transfer

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/hex"
	"encoding/json"
	"io"
	"sync"
	"time"
)

const protocol = "localpath-transfer/1"

// Peer is the node plugin of one node.
type Peer struct {
	Address     string // host:port
	Fingerprint string
}

// A Directory says who runs on a node now. A stranger can choose the name that it is asked for.
type Directory interface {
	Find(ctx context.Context, node string) (Peer, error)
}

// A Handler decides whether peerNode, which is authenticated, may have what it asks for.
// Its ctx ends when it returns. A stream that is not nil runs once the answer has been sent, and then the connection is
// closed.
type Handler func(
	ctx context.Context, peerNode string, request json.RawMessage,
) (answer any, stream func(context.Context, io.ReadWriteCloser) error, err error)

// Endpoint is one node's end of all transfers. It is safe for concurrent use.
type Endpoint struct {
	directory   Directory
	tls         *tls.Config
	fingerprint string
	// greetPatience is how long a connection may last before the other side is known.
	greetPatience time.Duration

	mu       sync.Mutex
	handlers map[string]Handler
}

// New makes a node's key, which is never stored. It asks the directory nothing.
func New(node string, directory Directory) (*Endpoint, error) {
	public, private, err := ed25519.GenerateKey(nil)
	if err != nil {
		return nil, err
	}
	// Only the name and the key count, so the nodes' clocks need not agree.
	template := &x509.Certificate{Subject: pkix.Name{CommonName: node}}
	signed, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	if err != nil {
		return nil, err
	}
	certificate, err := x509.ParseCertificate(signed)
	if err != nil {
		return nil, err
	}
	config := &tls.Config{
		Certificates:           []tls.Certificate{{Certificate: [][]byte{signed}, PrivateKey: private}},
		MinVersion:             tls.VersionTLS13,
		NextProtos:             []string{protocol},
		SessionTicketsDisabled: true,
		// The handshake proves that the other side has its key. Both sides then compare that key with the directory's.
		ClientAuth:         tls.RequireAnyClientCert,
		InsecureSkipVerify: true,
	}
	return &Endpoint{
		directory: directory, tls: config, fingerprint: fingerprint(certificate),
		greetPatience: 15 * time.Second, handlers: map[string]Handler{},
	}, nil
}

// Fingerprint is what other nodes' directories must give for this one.
func (e *Endpoint) Fingerprint() string { return e.fingerprint }

func fingerprint(certificate *x509.Certificate) string {
	sum := sha256.Sum256(certificate.RawSubjectPublicKeyInfo)
	return "sha256:" + hex.EncodeToString(sum[:])
}

// Handle has h serve the requests of one kind.
func (e *Endpoint) Handle(kind string, h Handler) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.handlers[kind] = h
}

func (e *Endpoint) handler(kind string) Handler {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.handlers[kind]
}
