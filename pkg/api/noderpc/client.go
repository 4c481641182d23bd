package noderpc

import (
	"cmp"
	"context"
	"errors"
	"io"
	"math"
	"strings"
	"time"
	"unicode"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/localpath-csi/localpath-csi/pkg/api/grpcerr"
)

// Target is a place where the service is served. Each call has a connection of its own.
type Target struct {
	Dial func(context.Context) (*grpc.ClientConn, error)
	// Unreachable words the failure of a connection.
	Unreachable func(cause string) error
	// Peer names the node, if it is another than the caller's. Its errors are then quoted, and made safe to print.
	Peer string
	// AnswerTimeout, unless it is 0, limits the wait for a response, or for a stream to be accepted.
	AnswerTimeout time.Duration
}

// Call makes a call. The handler's error keeps its volume.Kind.
func (m Method[Request, Response]) Call(ctx context.Context, to Target, request Request) (response Response, _ error) {
	conn, stream, err := to.open(ctx, string(m), request)
	if err != nil {
		return response, err
	}
	defer conn.Close()
	err = to.await(conn, func() error {
		if err := stream.RecvMsg(&response); err != nil {
			return to.explain(ctx, stream, err)
		}
		return nil
	})
	return response, err
}

// ClientConn is the caller's end of a Stream, and lasts until it is closed or its context ends.
type ClientConn[Result any] struct {
	*Conn
	// CloseWrite ends the bytes that the server reads.
	CloseWrite func() error
	explain    func(error) error
}

// Open returns once the handler has accepted the request.
func (m Stream[Request, Result]) Open(ctx context.Context, to Target, request Request) (*ClientConn[Result], error) {
	conn, stream, err := to.open(ctx, string(m), request)
	if err != nil {
		return nil, err
	}
	explain := func(err error) error { return to.explain(ctx, stream, err) }
	if err := to.await(conn, func() error {
		if header, _ := stream.Header(); len(header[answeredKey]) == 0 { // the next read has the reason
			return explain(cmp.Or(stream.RecvMsg(new(None)), io.ErrUnexpectedEOF))
		}
		return nil
	}); err != nil {
		conn.close()
		return nil, err
	}
	return &ClientConn[Result]{Conn: conn, CloseWrite: stream.CloseSend, explain: explain}, nil
}

// Result drops the bytes that have not been read, and gives what the handler has returned.
func (c *ClientConn[Result]) Result() (result Result, _ error) {
	_, _ = io.Copy(io.Discard, c) // its failure is in c.failure
	err := c.failure
	if err == nil {
		err = c.stream.RecvMsg(&result)
	}
	if err != nil {
		return result, c.explain(err)
	}
	return result, nil
}

func (t Target) open(ctx context.Context, method string, request any) (*Conn, grpc.ClientStream, error) {
	client, err := t.Dial(ctx)
	if err != nil {
		return nil, nil, cmp.Or(context.Cause(ctx), t.Unreachable(err.Error()))
	}
	conn := &Conn{close: func() { _ = client.Close() }}
	stream, err := client.NewStream(ctx, &grpc.StreamDesc{ServerStreams: true, ClientStreams: true},
		"/"+ServiceName+"/"+method, grpc.ForceCodecV2(codec{}))
	if err == nil {
		conn.stream, err = stream, stream.SendMsg(request)
	}
	if err != nil && !errors.Is(err, io.EOF) { // after an EOF, the next read has the reason
		defer conn.Close()
		return nil, nil, cmp.Or(context.Cause(ctx), t.Unreachable(status.Convert(err).Message()))
	}
	return conn, stream, nil
}

func (t Target) await(conn *Conn, answer func() error) error {
	timer := time.AfterFunc(cmp.Or(t.AnswerTimeout, math.MaxInt64), conn.close)
	if err := answer(); timer.Stop() {
		return err
	}
	return t.Unreachable("it has not answered in " + t.AnswerTimeout.String())
}

func (t Target) explain(ctx context.Context, stream grpc.ClientStream, err error) error {
	answer := status.Convert(err)
	message := answer.Message()
	if t.Peer != "" {
		message = strings.Join(strings.FieldsFunc(message, func(r rune) bool { return !unicode.IsPrint(r) }), " ")
	}
	switch {
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case answer.Code() == codes.Unimplemented:
		return t.Unreachable(message + ": run the same release of the driver everywhere")
	case errors.Is(err, io.EOF) || len(stream.Trailer()[answeredKey]) == 0:
		return t.Unreachable(message)
	case t.Peer != "":
		message = "node " + t.Peer + ": " + message
	}
	return grpcerr.FromCode(answer.Code(), message)
}
