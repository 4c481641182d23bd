package transfer

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/peer"
	"k8s.io/klog/v2"
)

// These bound what callers can cost before they are known. So many handshakes end well within handshakeTimeout,
// so one address cannot keep the others out.
const (
	maxHandshakes        = 64
	maxHandshakesPerHost = 16
	lookUpsPerSecond     = 10
)

// A caller is looked up once for each connection, so a connection takes new calls only for this long.
const maxConnectionAge = time.Minute

// ServerOptions make a server that only other nodes' drivers can call.
func (e *Endpoint) ServerOptions() []grpc.ServerOption {
	return []grpc.ServerOption{
		grpc.Creds(e.newAuthenticator()), grpc.ConnectionTimeout(e.handshakeTimeout),
		grpc.MaxRecvMsgSize(maxMessageBytes), grpc.MaxConcurrentStreams(1), grpc.WriteBufferSize(batchBytes),
		grpc.KeepaliveParams(keepalive.ServerParameters{
			Time: maxSilence / 3, Timeout: maxSilence * 2 / 3, MaxConnectionAge: maxConnectionAge,
		}),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: maxSilence / 6}),
	}
}

// Caller names the node that has made a call to such a server.
func Caller(ctx context.Context) string {
	if from, ok := peer.FromContext(ctx); ok {
		if info, ok := from.AuthInfo.(credentials.TLSInfo); ok {
			return info.State.PeerCertificates[0].Subject.CommonName
		}
	}
	return ""
}

// authenticator adds the directory's check, and its limits, to gRPC's TLS.
type authenticator struct {
	credentials.TransportCredentials
	endpoint *Endpoint
	lookUps  *rate.Limiter
	logging  rate.Sometimes

	mu     sync.Mutex
	total  int // handshakes under way
	byHost map[string]int
}

func (e *Endpoint) newAuthenticator() *authenticator {
	a := &authenticator{
		endpoint: e, lookUps: rate.NewLimiter(lookUpsPerSecond, lookUpsPerSecond),
		logging: rate.Sometimes{First: 10, Interval: 10 * time.Second}, byHost: map[string]int{},
	}
	config := e.tls.Clone()
	config.VerifyConnection = a.verify
	a.TransportCredentials = batchedTLS{credentials.NewTLS(config)}
	return a
}

func (a *authenticator) ServerHandshake(raw net.Conn) (conn net.Conn, info credentials.AuthInfo, err error) {
	host, _, _ := net.SplitHostPort(raw.RemoteAddr().String())
	if a.admit(host) {
		defer a.release(host)
		conn, info, err = a.TransportCredentials.ServerHandshake(raw)
	} else {
		err = errors.New("too many connections are waiting to be identified")
	}
	if err != nil {
		a.logging.Do(func() { klog.ErrorS(err, "Refused a connection to the transfer port", "from", host) })
	}
	return conn, info, err
}

// verify runs inside the handshake, so a caller that it refuses learns nothing but "bad certificate".
func (a *authenticator) verify(state tls.ConnectionState) error {
	ctx, cancel := context.WithTimeout(context.Background(), a.endpoint.handshakeTimeout)
	defer cancel()
	if err := a.lookUps.Wait(ctx); err != nil {
		return err
	}
	certificate := state.PeerCertificates[0]
	found, err := a.endpoint.directory.Find(ctx, certificate.Subject.CommonName)
	if err == nil && found.Fingerprint != fingerprint(certificate) {
		err = errors.New("that node has published another key")
	}
	if err != nil {
		return fmt.Errorf("the caller says that it is node %.260q: %w", certificate.Subject.CommonName, err)
	}
	return nil
}

func (a *authenticator) admit(host string) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.total >= maxHandshakes || a.byHost[host] >= maxHandshakesPerHost {
		return false
	}
	a.total++
	a.byHost[host]++
	return true
}

func (a *authenticator) release(host string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.total--
	a.byHost[host]--
	if a.byHost[host] == 0 {
		delete(a.byHost, host)
	}
}
