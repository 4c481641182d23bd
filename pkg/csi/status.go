package csi

import (
	"context"
	"errors"
	"syscall"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// The first match counts. The code decides what the sidecars and the kubelet do next; see docs/architecture.md.
var codeOf = []struct {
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

func toStatus(err error) *status.Status {
	for _, mapping := range codeOf {
		if errors.Is(err, mapping.kind) {
			return status.New(mapping.code, err.Error())
		}
	}
	if known, ok := status.FromError(err); ok {
		return known
	}
	return status.New(codes.Internal, err.Error())
}

// require takes pairs of a field's name and value, and refuses the first that is empty.
func require(pairs ...string) error {
	for i := 0; i < len(pairs); i += 2 {
		if pairs[i+1] == "" {
			return missing(pairs[i])
		}
	}
	return nil
}

func missing(field string) error { return volume.ErrInvalid.Errorf("%s is required", field) }
