// Package clone lets a claim be restored or cloned on another node than its source's.
package clone

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/noderpc"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/peers"
	"github.com/localpath-csi/localpath-csi/pkg/transfer"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const apiTimeout = 20 * time.Second

type request = nodeapi.CopyRequest

// Fetcher is the destination's side. It implements engine.Peers.
type Fetcher struct {
	Directory peers.Directory
	Endpoint  *transfer.Endpoint
	Node      string
}

// Describe gives the source's record, with Used set.
func (f Fetcher) Describe(ctx context.Context, source engine.Source, claim volume.Claim) (*volume.Volume, error) {
	record, err := call(ctx, f, source, claim, noderpc.DescribeSource.Call)
	if err == nil && record == nil {
		err = errors.New("the source's node has not described it")
	}
	return record, err
}

// Fetch gives a connection on which the source's data arrives.
func (f Fetcher) Fetch(ctx context.Context, source engine.Source, claim volume.Claim) (io.ReadWriteCloser, error) {
	return call(ctx, f, source, claim, noderpc.SendCopy.Open)
}

func call[Response any](
	ctx context.Context, f Fetcher, source engine.Source, claim volume.Claim,
	method func(context.Context, noderpc.Target, request) (Response, error),
) (response Response, err error) {
	r := request{ID: source.ID, Snapshot: source.Snapshot, Claim: claim}
	node, err := f.sourceNode(ctx, r)
	if err == nil {
		response, err = method(ctx, peers.Target(f.Endpoint, node), r)
	}
	if errors.Is(err, volume.ErrOffline) {
		err = fmt.Errorf("the copy waits for its source: %w", err)
	}
	return response, err
}

func (f Fetcher) sourceNode(ctx context.Context, r request) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	value, err := authorize(ctx, f.Directory.Client, r, f.Node)
	switch {
	case err != nil:
		return "", err
	case value == "" && r.Snapshot:
		return "", volume.ErrOffline.Errorf("no node has disk %s, which holds the snapshot: attach it to one",
			r.ID.Disk())
	case value == "":
		return "", volume.ErrRefused.Errorf("the source's PV does not name its node: "+
			"make it again with a node affinity on %s", volume.TopologyKey)
	case value == volume.TopologyValue(f.Node):
		return "", volume.ErrOffline.Errorf("node %s no longer has disk %s: attach it again", f.Node, r.ID.Disk())
	}
	node, err := f.Directory.NodeName(ctx, value)
	if err != nil {
		return "", volume.ErrOffline.Errorf("%w", err)
	}
	return node, nil
}

// Engine is the part of the engine that a source needs.
type Engine interface {
	Describe(engine.Source) (engine.Volume, error)
	SendCopy(context.Context, engine.Source, io.ReadWriteCloser) error
}

// Handle gives this node's volumes and snapshots to the nodes on which claims wait for them.
func Handle(handlers *noderpc.Handlers, client *kube.Client, e Engine) {
	s := server{client, e}
	noderpc.DescribeSource.Handle(handlers, s.describe)
	noderpc.SendCopy.Handle(handlers, s.send)
}

type server struct {
	client *kube.Client
	engine Engine
}

func (s server) describe(ctx context.Context, r request) (*volume.Volume, error) {
	found, err := s.find(ctx, transfer.Caller(ctx), r)
	if err != nil {
		return nil, err
	}
	record := *found.Volume
	record.Used = max(record.Used, found.UsedBytes)
	return &record, nil
}

func (s server) send(ctx context.Context, r request) (noderpc.StreamFunc[noderpc.None], error) {
	_, err := s.find(ctx, transfer.Caller(ctx), r)
	return func(ctx context.Context, conn io.ReadWriteCloser) (noderpc.None, error) {
		klog.InfoS("Sending a copy", "source", r.ID, "claim", r.Claim.String(), "node", transfer.Caller(ctx))
		source := engine.Source{ID: r.ID, Snapshot: r.Snapshot}
		return noderpc.None{}, s.engine.SendCopy(ctx, source, transfer.LimitStalls(conn))
	}, err
}

// find asks the cluster before the engine, so that a refusal says nothing of what this node holds.
func (s server) find(ctx context.Context, caller string, r request) (engine.Volume, error) {
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	if _, err := authorize(ctx, s.client, r, caller); err != nil {
		return engine.Volume{}, err
	}
	return s.engine.Describe(engine.Source{ID: r.ID, Snapshot: r.Snapshot})
}
