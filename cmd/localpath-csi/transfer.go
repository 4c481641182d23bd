package main

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/peers"
	"github.com/localpath-csi/localpath-csi/pkg/transfer"
)

// transfers is this node's link to the others.
type transfers struct {
	endpoint     *transfer.Endpoint
	directory    peers.Directory
	pod, address string
}

// transfersIfAny gives nil without a port or without a cluster, through which alone nodes know each other.
func (f *nodeFlags) transfersIfAny(client *kube.Client) (*transfers, error) {
	if f.transferEndpoint == "" || client == nil {
		return nil, nil
	}
	pod, directory := os.Getenv("POD_NAME"), peers.Directory{Client: client, Namespace: os.Getenv("NAMESPACE")}
	if pod == "" || directory.Namespace == "" {
		return nil, errors.New("--transfer-endpoint needs this pod's name and namespace: set POD_NAME and NAMESPACE")
	}
	endpoint, err := transfer.New(f.name, directory)
	return &transfers{endpoint: endpoint, directory: directory, pod: pod, address: f.transferEndpoint}, err
}

func (t *transfers) serve(ctx context.Context) error {
	listener, err := transfer.Listen(ctx, t.address)
	if err != nil {
		return fmt.Errorf("--transfer-endpoint: %w", err)
	}
	t.endpoint.Serve(ctx, listener)
	return nil
}

func (t *transfers) publish(ctx context.Context) {
	t.directory.Publish(ctx, t.pod, t.endpoint.Fingerprint())
}
