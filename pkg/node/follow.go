package node

import (
	"github.com/localpath-csi/localpath-csi/pkg/api/noderpc"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/node/follow"
	"github.com/localpath-csi/localpath-csi/pkg/server"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// addFollowing lets snapshots follow their volumes. It gives follow.Service's Pending and MoveChanged.
func (c *cluster) addFollowing(
	group *server.Group, e *engine.Engine, handlers *noderpc.Handlers,
) (pending func(source volume.ID) (bytesLeft int64), moveChanged func(*v1alpha1.VolumeMove)) {
	options := follow.Options{
		Node: c.Name, Engine: e, Client: c.client, WhileIdle: c.history.WhileIdle,
		Peers: follow.RemotePeers{Directory: c.directory(), Endpoint: c.endpoint},
	}
	if c.Snapshots {
		options.Sidecar = c.Pod
	}
	service := follow.New(options)
	service.Handle(handlers)
	group.Go(service.Run)
	return service.Pending, service.MoveChanged
}
