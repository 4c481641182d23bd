// Package clone lets a claim be restored or cloned on another node than its source's.
package clone

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"time"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/peers"
	"github.com/localpath-csi/localpath-csi/pkg/transfer"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// The kinds of request.
const (
	describeKind = "describe-source"
	copyKind     = "copy-source"
)

const apiPatience = 20 * time.Second

type request struct {
	ID       volume.ID    `json:"id"`
	Snapshot bool         `json:"snapshot,omitempty"`
	Claim    volume.Claim `json:"claim"`
}

func (r request) source() engine.Source { return engine.Source{ID: r.ID, Snapshot: r.Snapshot} }

// Fetcher is the destination's side. It implements engine.Peers.
type Fetcher struct {
	Directory peers.Directory
	Endpoint  *transfer.Endpoint
	Node      string
}

// Describe gives the source's record, with Used set.
func (f Fetcher) Describe(ctx context.Context, source engine.Source, claim volume.Claim) (*volume.Volume, error) {
	var record volume.Volume
	conn, err := f.call(ctx, describeKind, request{source.ID, source.Snapshot, claim}, &record)
	if err != nil {
		return nil, err
	}
	_ = conn.Close()
	return &record, nil
}

// Fetch gives a connection on which the source's data arrives.
func (f Fetcher) Fetch(ctx context.Context, source engine.Source, claim volume.Claim) (io.ReadWriteCloser, error) {
	return f.call(ctx, copyKind, request{source.ID, source.Snapshot, claim}, nil)
}

func (f Fetcher) call(ctx context.Context, kind string, r request, answer any) (conn io.ReadWriteCloser, err error) {
	node, err := f.sourceNode(ctx, r)
	if err == nil {
		conn, err = f.Endpoint.Call(ctx, node, kind, r, answer)
	}
	if errors.Is(err, volume.ErrOffline) {
		err = fmt.Errorf("the copy waits for its source: %w", err)
	}
	return conn, err
}

func (f Fetcher) sourceNode(ctx context.Context, r request) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, apiPatience)
	defer cancel()
	value, err := wanted(ctx, f.Directory.Client, r, f.Node)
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

// Serve has the endpoint give this node's volumes and snapshots to the nodes on which claims wait for them.
func Serve(endpoint *transfer.Endpoint, client *kube.Client, e Engine) {
	s := server{client, e}
	endpoint.Handle(describeKind, s.describe)
	endpoint.Handle(copyKind, s.copy)
}

type server struct {
	client *kube.Client
	engine Engine
}

type stream = func(context.Context, io.ReadWriteCloser) error

func (s server) describe(ctx context.Context, peer string, body json.RawMessage) (any, stream, error) {
	_, found, err := s.allow(ctx, peer, body)
	if err != nil {
		return nil, nil, err
	}
	record := *found.Volume
	record.Used = max(record.Used, found.UsedBytes)
	return record, nil, nil
}

func (s server) copy(ctx context.Context, peer string, body json.RawMessage) (any, stream, error) {
	r, _, err := s.allow(ctx, peer, body)
	if err != nil {
		return nil, nil, err
	}
	return nil, func(ctx context.Context, conn io.ReadWriteCloser) error {
		klog.InfoS("Sending a copy", "source", r.ID, "claim", r.Claim.String(), "node", peer)
		return s.engine.SendCopy(ctx, r.source(), conn)
	}, nil
}

// allow asks the cluster before the engine, so that a refusal says nothing of what this node holds.
func (s server) allow(
	ctx context.Context, peer string, body json.RawMessage,
) (r request, found engine.Volume, err error) {
	if err := json.Unmarshal(body, &r); err != nil {
		return r, found, volume.ErrInvalid.Errorf("the request is garbled: %w", err)
	}
	ctx, cancel := context.WithTimeout(ctx, apiPatience)
	defer cancel()
	if _, err := wanted(ctx, s.client, r, peer); err != nil {
		return r, found, err
	}
	found, err = s.engine.Describe(r.source())
	return r, found, err
}
