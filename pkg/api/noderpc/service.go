// Package noderpc is the node plugin's own gRPC service. Its messages are the JSON of package nodeapi, and its streams
// carry bytes.
//
// A node serves it in three places, each with the methods that its callers may use:
//
//   - the admin socket, for the driver's subcommands and so for the kubectl plugin
//   - the transfer port, for other nodes, over mutual TLS
//   - the HTTP port, for the controller, and so for anyone
package noderpc

import (
	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// ServiceName begins the path of each method.
const ServiceName = "localpath.node.v1.Node"

// None is the request or response of a method that has none.
type None struct{}

// On the admin socket.
var (
	ListDisks   = Method[None, []nodeapi.Disk]("ListDisks")
	ListVolumes = Method[None, nodeapi.Inventory]("ListVolumes")
	ListShared  = Method[None, nodeapi.Shared]("ListShared")
	GetCapacity = Method[[]nodeapi.VolumeKind, []nodeapi.KindCapacity]("GetCapacity")
	ListTrash   = Method[None, []nodeapi.Trashed]("ListTrash")
	AcceptDisk  = Method[string, None]("AcceptDisk")
	Restore     = Method[volume.ID, nodeapi.Volume]("Restore")
	Purge       = Method[volume.ID, None]("Purge")
	Assign      = Method[nodeapi.Assignment, None]("Assign")
	Delete      = Method[volume.ID, None]("Delete")
	RemoveStray = Method[string, None]("RemoveStray")
	Adopt       = Method[[]nodeapi.Adoption, []nodeapi.Adopted]("Adopt")
	Disown      = Method[volume.ID, None]("Disown")
	KeepCopy    = Method[volume.ID, None]("KeepCopy")
	Export      = Stream[volume.ID, nodeapi.Exported]("Export")
	Import      = Stream[nodeapi.Import, nodeapi.Imported]("Import")
	ListPoints  = Method[nodeapi.PointsQuery, []nodeapi.Points]("ListPoints")
	// RunTask writes a line of JSON for each nodeapi.Progress.
	RunTask = Stream[nodeapi.Task, nodeapi.TaskResult]("RunTask")
)

// On the transfer port.
var (
	DescribeSource = Method[nodeapi.CopyRequest, *volume.Volume]("DescribeSource")
	SendCopy       = Stream[nodeapi.CopyRequest, None]("SendCopy")
	DescribeMove   = Method[nodeapi.MoveRequest, nodeapi.MoveSource]("DescribeMove")
	SendMove       = Stream[nodeapi.MoveRequest, None]("SendMove")
	InService      = Method[volume.ID, bool]("InService")
	GetFate        = Method[volume.ID, nodeapi.Fate]("GetFate")
	// ReceiveRounds carries the format of package rounds.
	ReceiveRounds = Stream[nodeapi.StandbyRequest, None]("ReceiveRounds")
	// EchoPings sends each byte back for as long as the standby has not been promoted.
	EchoPings = Stream[nodeapi.StandbyRequest, None]("EchoPings")
)

// ReserveGrowth is on the HTTP port.
var ReserveGrowth = Method[nodeapi.Growth, None]("ReserveGrowth")
