package transfer

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"runtime/debug"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

var errStranger = errors.New("it does not know this node's key as that of a node plugin")

// Listen opens the port for Serve.
func Listen(ctx context.Context, address string) (net.Listener, error) {
	config := net.ListenConfig{KeepAliveConfig: keepAlive, Control: limitSilence}
	config.SetMultipathTCP(false) // its sockets take no user timeout
	return config.Listen(ctx, "tcp", address)
}

// Serve answers other nodes until ctx ends. It then closes the listener and all connections, and waits for their
// handlers.
func (e *Endpoint) Serve(ctx context.Context, listener net.Listener) {
	defer context.AfterFunc(ctx, func() { _ = listener.Close() })()
	var running sync.WaitGroup
	defer running.Wait()
	lobby := newLobby()
	for {
		raw, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil { // such as too many open files, which passes
			lobby.complain(err, listener.Addr())
			time.Sleep(100 * time.Millisecond)
			continue
		}
		leave, err := lobby.enter(raw.RemoteAddr())
		if err != nil {
			lobby.complain(err, raw.RemoteAddr())
			_ = raw.Close()
			continue
		}
		running.Go(func() {
			defer context.AfterFunc(ctx, func() { _ = raw.Close() })()
			conn := tls.Server(raw, e.tls)
			defer conn.Close()
			node, err := e.identify(ctx, conn, lobby)
			leave()
			if err != nil {
				lobby.complain(err, raw.RemoteAddr())
			} else if err := e.answer(ctx, conn, node); err != nil && ctx.Err() == nil {
				klog.ErrorS(err, "A transfer ended early", "peer", node)
			}
		})
	}
}

// identify gives the node whose plugin is calling. It reads nothing but the handshake.
func (e *Endpoint) identify(ctx context.Context, conn *tls.Conn, lobby *lobby) (string, error) {
	deadline := time.Now().Add(e.greetPatience)
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	_ = conn.SetDeadline(deadline)
	if err := conn.Handshake(); err != nil {
		return "", err
	}
	certificate := conn.ConnectionState().PeerCertificates[0]
	node := certificate.Subject.CommonName
	if err := lobby.lookUps.Wait(ctx); err != nil {
		return "", err
	}
	peer, err := e.directory.Find(ctx, node)
	if err == nil && peer.Fingerprint != fingerprint(certificate) {
		err = errors.New("that node has published another key")
	}
	if err != nil {
		_ = failed(errStranger).write(conn) // a stranger learns nothing about the cluster
		return "", fmt.Errorf("the caller says that it is node %.260q: %w", node, err)
	}
	return node, frame{}.write(conn)
}

func (e *Endpoint) answer(ctx context.Context, conn net.Conn, node string) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("panic: %v\n%s", cause, debug.Stack())
		}
	}()
	_ = conn.SetDeadline(time.Now().Add(answerPatience + e.greetPatience))
	reply, stream, err := e.decide(ctx, conn, node)
	if err != nil {
		return failed(err).write(conn)
	}
	if _, err := conn.Write(reply); err != nil || stream == nil {
		return err
	}
	_ = conn.SetDeadline(time.Time{})
	return stream(ctx, conn)
}

func (e *Endpoint) decide(
	ctx context.Context, from io.Reader, node string,
) (reply []byte, stream func(context.Context, io.ReadWriteCloser) error, err error) {
	request, err := readFrame(from)
	if err != nil {
		return nil, nil, err
	}
	handle := e.handler(request.Kind)
	if handle == nil {
		return nil, nil, volume.ErrRefused.Errorf("its driver knows no request %.40q: "+
			"run the same release on all nodes", request.Kind)
	}
	ctx, cancel := context.WithTimeout(ctx, answerPatience)
	defer cancel()
	answer, stream, err := handle(ctx, node, request.Body)
	if err != nil {
		return nil, nil, err
	}
	body, err := json.Marshal(answer)
	if err == nil {
		reply, err = frame{Body: body}.encode()
	}
	return reply, stream, err
}
