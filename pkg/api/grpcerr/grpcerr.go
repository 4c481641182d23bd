// Package grpcerr is the one map between errors and gRPC codes, for CSI and for the node's own service.
package grpcerr

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"syscall"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// The first match counts. The code decides what the sidecars and the kubelet do next; see docs/architecture.md.
var mappings = []struct {
	kind error
	code codes.Code
}{
	{volume.ErrOffline, codes.Unavailable},
	{volume.ErrInvalid, codes.InvalidArgument},
	{volume.ErrNotFound, codes.NotFound},
	{volume.ErrExists, codes.AlreadyExists},
	{volume.ErrBusy, codes.Aborted},
	{volume.ErrRefused, codes.FailedPrecondition},
	{volume.ErrOutOfRange, codes.OutOfRange},
	{volume.ErrNoSpace, codes.ResourceExhausted},
	{syscall.ENOSPC, codes.ResourceExhausted},
	{syscall.EDQUOT, codes.ResourceExhausted},
	{context.Canceled, codes.Canceled},
	{context.DeadlineExceeded, codes.DeadlineExceeded},
}

// ToStatus gives an error its code. That of nil is OK.
func ToStatus(err error) *status.Status {
	for _, mapping := range mappings {
		if errors.Is(err, mapping.kind) {
			return status.New(mapping.code, err.Error())
		}
	}
	if known, ok := status.FromError(err); ok {
		return known
	}
	return status.New(codes.Internal, err.Error())
}

// FromCode makes an error of the volume.Kind that a code stands for, if any.
func FromCode(code codes.Code, message string) error {
	for _, mapping := range mappings {
		if kind, ok := errors.AsType[volume.Kind](mapping.kind); ok && mapping.code == code {
			return kind.Errorf("%s", message)
		}
	}
	return errors.New(message)
}

// FromPanic logs a handler's panic, and gives the error for its caller.
func FromPanic(cause any) error {
	klog.ErrorS(fmt.Errorf("%v", cause), "Call panicked", "stack", string(debug.Stack()))
	return status.Errorf(codes.Internal, "the driver has a bug (%v): please report it with the driver's log", cause)
}
