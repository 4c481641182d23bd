package movesim

import (
	"context"
	"io"
	"strconv"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/controller/failover"
	control "github.com/localpath-csi/localpath-csi/pkg/controller/move"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/kube/placement"
	agent "github.com/localpath-csi/localpath-csi/pkg/node/move"
	"github.com/localpath-csi/localpath-csi/pkg/node/standby"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// driver is one life of a node's driver in a fleet, put together as package node does.
type driver struct {
	*process
	f        *fleet
	m        *machine
	standbys *standby.Service
	retire   func() // ends it as an upgrade would

	mu      sync.Mutex
	wanted  v1alpha1.LocalPathNodeStatus
	edited  chan struct{}
	writing chan struct{}
}

func (f *fleet) newProcess(name string) *process {
	p := &process{w: f.world, name: name}
	p.ctx, p.kill = context.WithCancel(f.ctx)
	f.running[name] = p
	return p
}

// startController needs the world's lock, as does startDriver.
func (f *fleet) startController() {
	p := f.newProcess(controller)
	nodes := client[*corev1.Node]{p, f.nodes}
	objects := func(ctx context.Context) (o placement.Objects, err error) {
		if o.Moves, err = p.store().List(ctx); err != nil {
			return o, err
		}
		err = p.read(ctx, func() error {
			o.PVs, o.PVCs, o.Pods, o.Nodes = values(f.pvs), values(f.claims), values(f.pods), values(f.nodes)
			return nil
		})
		return o, err
	}
	raise := func(ctx context.Context, event *corev1.Event) error { return f.raise(ctx, p, event) }
	mover := control.New(control.Options{
		Store: p.store(), Swaps: p.swaps(), Objects: objects, Node: nodes.Get, Raise: raise,
		Pods: func(string) control.Pods { return fleetPods{pods{client[*corev1.Pod]{p, f.pods}}} },
	})
	rescuer := failover.New(failover.Options{
		Moves: p.store(), Volumes: p.volumes(), Nodes: nodes, Raise: raise, Objects: objects,
		Watch: failover.Watches{
			Volumes: follow(p, f.pvs), Claims: follow(p, f.claims), Classes: follow(p, f.classes),
			Nodes: follow(p, f.nodes), Drivers: follow(p, f.statuses), Moves: follow(p, f.volumeMoves),
			Pods: follow(p, f.pods),
		},
	})
	f.goroutines.Go(func() { mover.Run(p.ctx) })
	f.goroutines.Go(func() { rescuer.Run(p.ctx) })
	f.goroutines.Go(func() { follow(p, f.statuses)(p.ctx, each(mover.NodeChanged)) })
	f.goroutines.Go(func() { follow(p, f.volumeMoves)(p.ctx, each(mover.MoveChanged)) })
	f.goroutines.Go(func() {
		for sleep(p.ctx, 5*time.Second) {
			for _, name := range claimNames {
				_ = p.swaps().Advance(p.ctx, name)
			}
		}
	})
}

func (f *fleet) raise(ctx context.Context, p *process, event *corev1.Event) error {
	return p.read(ctx, func() error {
		f.events[event.Name] = event.Reason + ": " + event.Message
		return nil
	})
}

func (f *fleet) startDriver(m *machine) {
	p := f.newProcess(m.name)
	d := &driver{process: p, f: f, m: m, edited: make(chan struct{}, 1), writing: make(chan struct{}, 1)}
	k := keeper{disk{&process{w: f.world, name: m.name, ctx: p.ctx, local: true}}, m, f}
	d.standbys = standby.New(standby.Options{
		Node: m.name, Engine: k, Peers: d, Cluster: d, Store: p.store(), Volumes: p.volumes(), Publish: d.publish,
		TrashPassedOver: k.trashPassedOver,
	})
	p.agent = agent.New(agent.Options{
		Node: m.name, Engine: k, Peers: d, Store: p.store(), Swaps: p.swaps(), Volumes: p.volumes(), Publish: d.publish,
		Warn: func(ctx context.Context, id volume.ID, _ string) error { return p.raise(ctx, string(id), "kept") },
		Failovers: agent.Failovers{
			Standbys: d.standbys, Engine: k, Substitute: k.substitute,
			Trashed: func(ctx context.Context, v engine.Volume) {
				_ = p.raise(ctx, string(v.ID), volume.EventOldCopyKept)
			},
		},
	})
	working, retire := context.WithCancel(p.ctx)
	m.driver, d.retire = d, retire
	f.goroutines.Go(func() {
		if d.standbys.Run(working); p.ctx.Err() == nil && d.standbys.Guards() {
			ctx, cancel := context.WithTimeout(p.ctx, 5*time.Second)
			defer cancel()
			_ = d.standbys.Leave(ctx, d.flush)
		}
		p.kill()
	})
	f.goroutines.Go(func() { p.agent.Run(working) })
	f.goroutines.Go(func() { follow(p, f.pvs)(working, d.standbys.VolumeFollower()) })
	lag := m.movesLag
	f.goroutines.Go(func() {
		sleep(working, lag)
		follow(p, f.volumeMoves)(working, each(p.agent.MoveChanged))
	})
	f.goroutines.Go(func() {
		for working.Err() == nil {
			if d.flush(working) == nil {
				select {
				case <-d.edited:
				case <-working.Done():
				}
			}
		}
	})
}

func (d *driver) publish(change func(*v1alpha1.LocalPathNodeStatus)) {
	d.mu.Lock()
	defer d.mu.Unlock()
	change(&d.wanted)
	select {
	case d.edited <- struct{}{}:
	default:
	}
}

// flush shifts each time in the status to the machine's clock.
func (d *driver) flush(ctx context.Context) error {
	d.writing <- struct{}{}
	defer func() { <-d.writing }()
	d.mu.Lock()
	status := d.wanted.DeepCopy()
	d.mu.Unlock()
	shift := func(t *time.Time) {
		if !t.IsZero() {
			*t = t.Add(d.m.offset)
		}
	}
	shift(&status.MoveHeartbeat.Time)
	for key, report := range status.Moves {
		shift(&report.Instant.Time)
		status.Moves[key] = report
	}
	for pv, report := range status.Standbys {
		shift(&report.Instant.Time)
		status.Standbys[pv] = report
	}
	return d.write(ctx, func() error {
		disk := v1alpha1.DiskStatus{ID: d.w.disks[d.name], State: nodeapi.DiskOnline}
		if d.w.offline[disk.ID] {
			disk.State = nodeapi.DiskOffline
		}
		status.Disks = []v1alpha1.DiskStatus{disk}
		status.Conditions = []metav1.Condition{
			v1alpha1.Condition(v1alpha1.ConditionReady, !d.w.offline[disk.ID], "Disks", ""),
		}
		node := &v1alpha1.LocalPathNode{Status: *status}
		node.Name, node.UID = d.name, "driver"
		d.w.statuses.put(d.w, node)
		return nil
	})
}

func (d *driver) Heartbeat(ctx context.Context, node string) (heartbeat string, err error) {
	err = d.read(ctx, func() error {
		if renewed := d.f.machines[node].renewed; d.f.nodes[node] != nil {
			heartbeat = strconv.FormatInt(renewed.UnixNano(), 10)
		}
		return nil
	})
	return heartbeat, err
}

func (d *driver) Status(ctx context.Context, node string) (status v1alpha1.LocalPathNodeStatus, err error) {
	err = d.read(ctx, func() error {
		if found := d.w.statuses[node]; found != nil {
			status = *found.Status.DeepCopy()
		}
		return nil
	})
	return status, err
}

func (d *driver) NodeOf(ctx context.Context, disk volume.DiskID) (node string, err error) {
	err = d.read(ctx, func() error {
		for name, found := range d.w.statuses {
			if found.Status.Disks[0].ID == disk {
				node = name
			}
		}
		return nil
	})
	return node, err
}

func (d *driver) Raise(ctx context.Context, event *corev1.Event) error {
	return d.f.raise(ctx, d.process, event)
}

// dial needs the API server at both ends, since that has the addresses and the keys.
func (d *driver) dial(ctx context.Context, node string) (peer *driver, _ error) {
	var reached bool
	d.w.do(func() {
		peer = d.f.machines[node].driver
		reached = d.w.connects(d.name, node) && d.w.reachesAPI(d.name) && d.w.reachesAPI(node)
	})
	if !reached {
		sleep(ctx, dialTimeout)
	}
	if !sleep(ctx, time.Millisecond) || !reached || d.ctx.Err() != nil || peer.ctx.Err() != nil {
		return nil, volume.ErrOffline.Errorf("cannot reach node %s", node)
	}
	return peer, nil
}

// open has another node serve a stream.
func (d *driver) open(
	ctx context.Context, node string, accept func(context.Context, *driver) (func(io.ReadWriteCloser) error, error),
) (io.ReadWriteCloser, error) {
	peer, err := d.dial(ctx, node)
	if err != nil {
		return nil, err
	}
	near, far := newStream(d.process, peer.process)
	serve, err := accept(far.ctx, peer)
	if err != nil {
		near.close()
		far.close()
		return nil, err
	}
	d.w.goroutines.Go(func() {
		defer far.close()
		_ = serve(far)
	})
	return near, nil
}

func (d *driver) ReceiveRounds(ctx context.Context, node string, r nodeapi.StandbyRequest) (io.ReadWriteCloser, error) {
	return d.open(ctx, node, func(ctx context.Context, peer *driver) (func(io.ReadWriteCloser) error, error) {
		return peer.standbys.ReceiveRounds(ctx, d.name, r)
	})
}

func (d *driver) EchoPings(ctx context.Context, node string, r nodeapi.StandbyRequest) (io.ReadWriteCloser, error) {
	return d.open(ctx, node, func(_ context.Context, peer *driver) (func(io.ReadWriteCloser) error, error) {
		return peer.standbys.EchoPings(d.name, r)
	})
}

func (d *driver) Send(ctx context.Context, node string, r nodeapi.MoveRequest) (io.ReadWriteCloser, error) {
	return d.open(ctx, node, func(ctx context.Context, peer *driver) (func(io.ReadWriteCloser) error, error) {
		send, err := peer.agent.Send(d.name, r)
		return func(conn io.ReadWriteCloser) error { return send(ctx, conn) }, err
	})
}

func (d *driver) Fate(ctx context.Context, node string, id volume.ID) (nodeapi.Fate, error) {
	peer, err := d.dial(ctx, node)
	if err != nil {
		return nodeapi.FateUnknown, err
	}
	return peer.standbys.Fate(id), nil
}

func (d *driver) Describe(ctx context.Context, node string, r nodeapi.MoveRequest) (nodeapi.MoveSource, error) {
	peer, err := d.dial(ctx, node)
	if err != nil {
		return nodeapi.MoveSource{}, err
	}
	return peer.agent.Describe(d.name, r)
}

func (d *driver) InService(ctx context.Context, node string, id volume.ID) (bool, error) {
	peer, err := d.dial(ctx, node)
	return err == nil && peer.agent.InService(id), err
}

// fleetPods lets a pod be deleted by force while it runs, as a failover must.
type fleetPods struct{ pods }

func (c fleetPods) List(ctx context.Context, options metav1.ListOptions) (*corev1.PodList, error) {
	if strings.Contains(options.FieldSelector, "status.phase!=Running") { // no pod ends by itself
		return &corev1.PodList{}, nil
	}
	return c.pods.List(ctx, options)
}

func (c fleetPods) Evict(ctx context.Context, pod metav1.Object, dryRun bool) error {
	return c.write(ctx, func() error {
		found, err := c.table.current(pod.GetName(), pod.GetUID(), "")
		if err == nil && !dryRun {
			c.w.evict(found)
		}
		return err
	})
}

func (c fleetPods) Remove(ctx context.Context, pod metav1.Object, graceSeconds *int64) error {
	return c.write(ctx, func() error {
		found, err := c.table.current(pod.GetName(), pod.GetUID(), "")
		if err == nil {
			if c.w.evict(found); graceSeconds != nil {
				c.w.removePod()
			}
		}
		return err
	})
}
