// Package transfer connects node plugins to each other, for gRPC over mutual TLS.
//
// There is no certificate authority. Each driver makes a key when it starts, and the others pin the fingerprint that a
// Directory gives for its node. A server knows its caller before it reads a request.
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
	"fmt"
	"io"
	"net"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"
)

const (
	dialTimeout      = 10 * time.Second
	handshakeTimeout = 15 * time.Second
	// maxSilence is how soon a peer that has vanished is noticed. It also ends a stream whose reader takes nothing.
	maxSilence = 30 * time.Second
	// maxMessageBytes leaves room for a record with the 256 KiB of parameters that a class may have.
	maxMessageBytes = 512 << 10
)

// Peer is the node plugin of one node.
type Peer struct {
	Address     string // host:port
	Fingerprint string
}

// A Directory says who runs on a node now. Anyone who connects can choose the name that it is asked for.
type Directory interface {
	Find(ctx context.Context, node string) (Peer, error)
}

// Endpoint is one node's end of all transfers. It is safe for concurrent use.
type Endpoint struct {
	directory        Directory
	tls              *tls.Config
	fingerprint      string
	handshakeTimeout time.Duration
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
		SessionTicketsDisabled: true,
		// The handshake proves that the other side has its key. Both sides then compare that key with the directory's.
		ClientAuth:         tls.RequireAnyClientCert,
		InsecureSkipVerify: true,
	}
	return &Endpoint{directory, config, fingerprint(certificate), handshakeTimeout}, nil
}

// Fingerprint is what other nodes' directories must give for this one.
func (e *Endpoint) Fingerprint() string { return e.fingerprint }

func fingerprint(certificate *x509.Certificate) string {
	sum := sha256.Sum256(certificate.RawSubjectPublicKeyInfo)
	return "sha256:" + hex.EncodeToString(sum[:])
}

// Dial gives a connection to a node's driver, which takes no other key than the one that it has published.
func (e *Endpoint) Dial(ctx context.Context, node string) (*grpc.ClientConn, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	peer, err := e.directory.Find(ctx, node)
	if err != nil {
		return nil, err
	}
	config := e.tls.Clone()
	config.VerifyConnection = func(state tls.ConnectionState) error {
		if fingerprint(state.PeerCertificates[0]) != peer.Fingerprint {
			return fmt.Errorf("the key at %s is not the one that its driver published, "+
				"as happens briefly after a restart", peer.Address)
		}
		return nil
	}
	return grpc.NewClient("passthrough:///peer",
		grpc.WithTransportCredentials(batchedTLS{credentials.NewTLS(config)}), grpc.WithWriteBufferSize(batchBytes),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: maxSilence / 3, Timeout: maxSilence * 2 / 3}),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxMessageBytes)),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
			conn, err := (&net.Dialer{Timeout: dialTimeout}).DialContext(ctx, "tcp", peer.Address)
			if err != nil {
				err = fmt.Errorf("%w: check that the node is up, "+
					"and that no firewall or NetworkPolicy closes that port", err)
			}
			return conn, err
		}))
}

// LimitStalls closes a stream once a write has waited too long. A peer whose disk hangs still answers pings, and
// would keep the source from being deleted.
func LimitStalls(conn io.ReadWriteCloser) io.ReadWriteCloser { return stallLimit{conn} }

type stallLimit struct{ io.ReadWriteCloser }

func (s stallLimit) Write(p []byte) (int, error) {
	defer time.AfterFunc(maxSilence, func() { _ = s.Close() }).Stop()
	return s.ReadWriteCloser.Write(p)
}
