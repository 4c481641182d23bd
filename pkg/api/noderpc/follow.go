package noderpc

import (
	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// On the transfer port, for snapshots that follow their volume. The node that it has left calls them.
var (
	ExpectFollower = Method[nodeapi.Follower, None]("ExpectFollower")
	// ReceiveFollower carries the format of package stream.
	ReceiveFollower = Stream[nodeapi.Follower, None]("ReceiveFollower")
	KeepFollower    = Method[nodeapi.Follower, nodeapi.Kept]("KeepFollower")
	SnapshotInUse   = Method[volume.ID, bool]("SnapshotInUse")
)
