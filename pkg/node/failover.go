package node

import (
	"context"
	"fmt"
	"slices"
	"time"

	csispec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/api/grpcerr"
	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/noderpc"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/node/move"
	"github.com/localpath-csi/localpath-csi/pkg/node/route"
	"github.com/localpath-csi/localpath-csi/pkg/node/standby"
	"github.com/localpath-csi/localpath-csi/pkg/server"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const failoverTimeout = 5 * time.Second

// addStandbys gives what the agent of moves needs for failovers.
func (c *cluster) addStandbys(group *server.Group, e *engine.Engine, handlers *noderpc.Handlers) move.Failovers {
	remote := standby.Remote{Directory: c.directory(), Endpoint: c.endpoint}
	c.standbys = standby.New(standby.Options{
		Node: c.Name, Engine: e, Peers: remote, Cluster: remote, Store: movestore.New(c.client, c.Namespace),
		Volumes: c.client.Volumes(), Publish: c.status.Update,
		TrashPassedOver: func(ctx context.Context, v engine.Volume) error {
			err := e.TrashPassedOver(v.ID)
			if err == nil {
				c.tellOfOldCopy(ctx, v)
			}
			return err
		},
	})
	c.standbys.Handle(handlers)
	c.keeper.ShareVolumes(c.standbys.VolumeFollower())
	group.Go(func(ctx context.Context) {
		c.standbys.Run(ctx)
		c.leaveIfReplaced(context.WithoutCancel(ctx))
	})
	return move.Failovers{
		Standbys: c.standbys, Engine: e, Trashed: c.tellOfOldCopy,
		Substitute: func(
			ctx context.Context, key string, pv *corev1.PersistentVolume, fromBackup bool,
		) (engine.Volume, metav1.Time, error) {
			return c.substitute(ctx, e, key, pv, fromBackup)
		},
	}
}

// leaveIfReplaced keeps an upgrade or an uninstall from freezing pods. A machine that shuts down stays guarded.
func (c *cluster) leaveIfReplaced(ctx context.Context) {
	if !c.standbys.Guards() {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, failoverTimeout)
	defer cancel()
	pod, err := c.client.Pods(c.Namespace).Get(ctx, c.Pod)
	if err == nil && pod.DeletionTimestamp != nil {
		err = c.standbys.Leave(ctx, c.status.Flush)
	}
	if err != nil {
		klog.ErrorS(err, "Pods under failover: auto are frozen unless a driver starts here soon")
	}
}

// guardedEngine keeps a claim from starting empty while its standby is all that is left of it.
type guardedEngine struct {
	*route.Volumes
	cluster *cluster
}

func (g guardedEngine) ShareDisks() []engine.Disk { return g.Shares.Disks() }
func (g guardedEngine) Unread() []volume.DiskID   { return g.Shares.Unread() }

func (g guardedEngine) List() []engine.Volume {
	if g.cluster.standbys == nil {
		return g.Volumes.List()
	}
	return append(g.Volumes.List(), g.cluster.standbys.Unclaimed()...)
}

func (c *cluster) describeStandbys() map[volume.Claim]nodeapi.Standby {
	if c.standbys == nil {
		return nil
	}
	_, byClaim := c.standbys.Describe()
	return byClaim
}

func (c *cluster) substitute(
	ctx context.Context, e *engine.Engine, key string, pv *corev1.PersistentVolume, fromBackup bool,
) (_ engine.Volume, instant metav1.Time, err error) {
	id, claim := pvinfo.ID(pv), pvinfo.Claim(pv)
	if !id.Valid() {
		return engine.Volume{}, instant, volume.ErrInvalid.Errorf("PV %s names no volume", pv.Name)
	}
	lost := &volume.Volume{
		ID: id, Name: id.Key(), Claim: claim, Size: pv.Spec.Capacity.Storage().Value(),
		Block:       pvinfo.IsBlock(pv),
		MixedAccess: len(pv.Spec.AccessModes) > 1 && slices.Contains(pv.Spec.AccessModes, corev1.ReadOnlyMany),
		Backend:     volume.Backend(pv.Spec.CSI.VolumeAttributes["backend"]), FSType: pv.Spec.CSI.FSType,
	}
	switch class, known := c.gate.Class(pv.Spec.StorageClassName); {
	case !known:
		return engine.Volume{}, instant, volume.ErrBusy.Errorf("the driver has yet to read the classes")
	case class != nil:
		lost.Parameters = class.Parameters
	case lost.Backend != "" && lost.Hard():
		lost.Parameters = map[string]string{"sizeLimit": "hard"}
	}
	if class, err := volume.ParseClass(lost.Parameters); err == nil {
		lost.KeepSeconds = class.KeepSeconds
	}
	var backup *engine.Backup
	if fromBackup {
		if backup, err = c.history.Latest(ctx, claim); err != nil {
			return engine.Volume{}, instant, err
		}
	}
	made, err := e.CreateSubstitute(ctx, engine.IncomingRequest{Move: key, Source: lost, Claim: claim}, backup)
	if err == nil {
		instant = metav1.NewTime(made.History.Backups.Time.Truncate(time.Second))
	}
	return made, instant, err
}

func (c *cluster) tellOfOldCopy(ctx context.Context, v engine.Volume) {
	about := kube.NodeRef(c.Name)
	if claim, err := c.client.Claims(v.Claim.Namespace).Get(ctx, v.Claim.Name); err == nil {
		about = kube.ClaimRef(claim.Namespace, claim.Name, claim.UID)
	}
	message := fmt.Sprintf("Node %s is back. What claim %s had there, with any writes that the failover lost, "+
		"is in its trash until you purge it. To get it as a new claim: "+
		"kubectl localpath trash restore %s %s-old -n %s",
		c.Name, v.Claim, v.ID, v.Claim.Name, v.Claim.Namespace)
	if err := c.client.Raise(ctx, kube.NewWarning(about, volume.EventOldCopyKept, message, v.ID)); err != nil {
		klog.ErrorS(err, "Cannot raise an event", "message", message)
	}
}

// guardMounts has a mount wait for its permit, and an unmount hold a drain.
func (c *cluster) guardMounts(e *engine.Engine) grpc.UnaryServerInterceptor {
	return func(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
		if publish, is := request.(*csispec.NodePublishVolumeRequest); is {
			done, err := c.standbys.Admit(ctx, volume.ID(publish.GetVolumeId()), publish.GetTargetPath())
			if err != nil {
				return nil, grpcerr.ToStatus(err).Err()
			}
			defer done()
		}
		response, err := handle(ctx, request)
		if unpublish, is := request.(*csispec.NodeUnpublishVolumeRequest); is && err == nil {
			if id := volume.ID(unpublish.GetVolumeId()); c.leavesInDrain(ctx, e, id) {
				err = grpcerr.ToStatus(c.agent.HoldDrain(ctx, id, c.pendingSnapshots)).Err()
			}
		}
		return response, err
	}
}

// leavesInDrain reports whether the controller is about to move a volume. It makes no request for a volume that stays.
func (c *cluster) leavesInDrain(ctx context.Context, e *engine.Engine, id volume.ID) bool {
	v, err := e.Get(id)
	if err != nil || v.Diverged || v.Binding == nil || v.Binding.Ephemeral {
		return false
	}
	parameters := v.Parameters
	if class, _ := c.gate.Class(v.Binding.Class); class != nil {
		parameters = class.Parameters
	}
	if volume.ProtectionOf(parameters, v.Binding.Annotations).OnDrain != volume.Move {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, failoverTimeout)
	defer cancel()
	if node, err := c.client.Nodes().Get(ctx, c.Name); err != nil || !node.Spec.Unschedulable {
		return false
	}
	pods, podsErr := c.client.Pods(v.Claim.Namespace).List(ctx,
		metav1.ListOptions{FieldSelector: "spec.nodeName=" + c.Name})
	nodes, nodesErr := c.client.Nodes().List(ctx, metav1.ListOptions{LabelSelector: volume.TopologyKey})
	return podsErr != nil || nodesErr != nil || slices.ContainsFunc(pods.Items, func(pod corev1.Pod) bool {
		return schedule.Evicted(&pod) && slices.Contains(claims.Of(&pod), v.Claim.Name)
	}) && slices.ContainsFunc(nodes.Items, func(other corev1.Node) bool {
		return schedule.InService(&other) && !other.Spec.Unschedulable
	})
}
