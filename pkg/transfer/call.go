package transfer

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	dialPatience = 10 * time.Second
	// answerPatience is how long a Handler may take. A stream has no limit.
	answerPatience = time.Minute
)

// Call sends a request to a node and decodes its answer, unless answer is nil. The caller closes the connection, which
// carries the handler's stream and outlives ctx. A handler's error keeps its volume.Kind; a node that cannot be reached
// gives ErrOffline.
func (e *Endpoint) Call(ctx context.Context, node, kind string, request, answer any) (io.ReadWriteCloser, error) {
	body, err := json.Marshal(request)
	if err != nil {
		return nil, err
	}
	question, err := frame{Kind: kind, Body: body}.encode()
	if err != nil {
		return nil, err
	}
	conn, reply, err := e.exchange(ctx, node, question)
	if err != nil {
		return nil, cmp.Or(ctx.Err(), volume.ErrOffline.Errorf("cannot reach node %s: %v", node, err))
	}
	if err = reply.err(); err == nil && answer != nil {
		err = json.Unmarshal(reply.Body, answer)
	}
	if err != nil {
		_ = conn.Close()
		return nil, fmt.Errorf("node %s: %w", node, err)
	}
	return conn, nil
}

func (e *Endpoint) exchange(ctx context.Context, node string, question []byte) (*tls.Conn, frame, error) {
	finding, cancel := context.WithTimeout(ctx, dialPatience)
	defer cancel()
	peer, err := e.directory.Find(finding, node)
	if err != nil {
		return nil, frame{}, err
	}
	dialer := net.Dialer{Timeout: dialPatience, KeepAliveConfig: keepAlive, Control: limitSilence}
	raw, err := dialer.DialContext(ctx, "tcp", peer.Address)
	if err != nil {
		return nil, frame{}, fmt.Errorf("%w: check that the node is up, "+
			"and that no firewall or NetworkPolicy closes that port", err)
	}
	config := e.tls.Clone()
	config.VerifyConnection = func(state tls.ConnectionState) error {
		if fingerprint(state.PeerCertificates[0]) != peer.Fingerprint {
			return errors.New("the key at " + peer.Address + " is not the one that its driver published, " +
				"as happens briefly after a restart")
		}
		return nil
	}
	conn := tls.Client(raw, config)
	stop := context.AfterFunc(ctx, func() { _ = raw.Close() })
	reply, err := e.ask(conn, question)
	if !stop() || err != nil {
		_ = raw.Close()
		return nil, frame{}, cmp.Or(err, ctx.Err())
	}
	return conn, reply, nil
}

func (e *Endpoint) ask(conn *tls.Conn, question []byte) (frame, error) {
	_ = conn.SetDeadline(time.Now().Add(e.greetPatience))
	welcome, err := readFrame(conn)
	if err := cmp.Or(err, welcome.err()); err != nil {
		return frame{}, err
	}
	_ = conn.SetDeadline(time.Now().Add(answerPatience + e.greetPatience))
	defer conn.SetDeadline(time.Time{}) //nolint:errcheck // only a closed connection fails, and its next use says so
	if _, err := conn.Write(question); err != nil {
		return frame{}, err
	}
	return readFrame(conn)
}
