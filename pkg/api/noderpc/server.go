package noderpc

import (
	"cmp"
	"context"
	"io"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/api/grpcerr"
)

const (
	// answeredKey is in the metadata of a handler's own answer, which tells its errors from those of the connection.
	answeredKey   = "localpath-answered"
	maxErrorRunes = 4000
)

// Method is a call with one request and one response. Its value is its name.
type Method[Request, Response any] string

// Stream is a call that carries bytes both ways between its request and its result.
type Stream[Request, Result any] string

// Handlers are the methods that one server has.
type Handlers struct{ desc grpc.ServiceDesc }

// NewServer serves the handlers.
func (h *Handlers) NewServer(options ...grpc.ServerOption) *grpc.Server {
	server := grpc.NewServer(append(options, grpc.ForceServerCodecV2(codec{}))...)
	h.desc.ServiceName = ServiceName
	server.RegisterService(&h.desc, nil)
	return server
}

// Handle adds a method's handler.
func (m Method[Request, Response]) Handle(h *Handlers, handle func(context.Context, Request) (Response, error)) {
	h.add(string(m), func(stream grpc.ServerStream) error {
		var request Request
		if err := stream.RecvMsg(&request); err != nil {
			return err
		}
		response, err := handle(stream.Context(), request)
		if err != nil {
			return err
		}
		return stream.SendMsg(response)
	})
}

// A StreamFunc serves a stream that has been accepted. Closing conn ends the stream with no result.
type StreamFunc[Result any] = func(ctx context.Context, conn io.ReadWriteCloser) (Result, error)

// Handle adds a stream's handler, which first decides whether to accept the request.
func (m Stream[Request, Result]) Handle(
	h *Handlers, accept func(context.Context, Request) (StreamFunc[Result], error),
) {
	h.add(string(m), func(stream grpc.ServerStream) error {
		var request Request
		if err := stream.RecvMsg(&request); err != nil {
			return err
		}
		serve, err := accept(stream.Context(), request)
		if err != nil {
			return err
		}
		if err := stream.SendHeader(metadata.Pairs(answeredKey, "true")); err != nil {
			return err
		}
		return m.run(stream, serve)
	})
}

// run gives serve a goroutine, since only the handler's return interrupts a read or a write.
func (m Stream[Request, Result]) run(stream grpc.ServerStream, serve StreamFunc[Result]) error {
	open, closeConn := context.WithCancel(stream.Context())
	defer closeConn()
	done := make(chan error, 1)
	go func() {
		err := recovered(func() error {
			result, err := serve(stream.Context(), &Conn{stream: stream, close: closeConn})
			if err != nil || open.Err() != nil {
				return err
			}
			return cmp.Or(stream.SendMsg(chunk{}), stream.SendMsg(result))
		})
		if err != nil {
			klog.InfoS("A stream ended early", "method", m, "err", err)
		}
		done <- err
	}()
	select {
	case err := <-done:
		return err
	case <-open.Done():
		return nil
	}
}

func (h *Handlers) add(name string, handle func(grpc.ServerStream) error) {
	h.desc.Streams = append(h.desc.Streams, grpc.StreamDesc{
		StreamName: name, ServerStreams: true, ClientStreams: true,
		Handler: func(_ any, stream grpc.ServerStream) error {
			answer := grpcerr.ToStatus(recovered(func() error { return handle(stream) }))
			stream.SetTrailer(metadata.Pairs(answeredKey, "true"))
			return status.Errorf(answer.Code(), "%.*s", maxErrorRunes, answer.Message())
		},
	})
}

func recovered(work func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = grpcerr.FromPanic(cause)
		}
	}()
	return work()
}
