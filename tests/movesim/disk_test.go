package movesim

import (
	"bufio"
	"context"
	"encoding/json"
	"io"
	"net"
	"slices"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// stored is a volume on a node's disk. Its data is a count of records.
type stored struct {
	volume.Volume
	node    string
	records int

	// Only for standbys.
	journal int
	torn    bool // its data is of no one instant
	locked  bool
}

func (s *stored) describe() engine.Volume {
	return engine.Volume{Volume: new(s.Volume), Disk: "/disk-" + s.node, UsedBytes: volumeBytes}
}

func (w *world) online(v *stored) bool { return !w.offline[v.ID.Disk()] }

const volumeBytes = 1 << 20

// disk stands in for a node's engine, with the same states and refusals. checkEngines holds it to that.
type disk struct{ *process }

func (d disk) get(id volume.ID) (*stored, error) {
	switch v := d.w.data[id]; {
	case v == nil || v.node != d.name:
	case !d.w.online(v):
		return nil, volume.ErrOffline.Errorf("the disk of volume %s is offline", id)
	default:
		return v, nil
	}
	return nil, volume.ErrNotFound.Errorf("no volume %s", id)
}

// turn erases the volume if to is empty.
func (d disk) turn(id volume.ID, to volume.State, from ...volume.State) error {
	return d.write(d.ctx, func() error {
		switch v, err := d.get(id); {
		case err != nil && to == "":
		case err != nil:
			return err
		case v.State != to && !slices.Contains(from, v.State):
			return volume.ErrRefused.Errorf("volume %s is %s", id, v.State)
		case to == "" && v.State != volume.Incoming:
			d.w.fail("%s erased a whole copy of %s", d.name, v.Name)
		case to == "":
			delete(d.w.data, id)
		default:
			v.State, v.Diverged = to, v.Diverged && v.State == to
		}
		return nil
	})
}

func (d disk) Fence(id volume.ID) error    { return d.turn(id, volume.Fenced, volume.Ready) }
func (d disk) Unfence(id volume.ID) error  { return d.turn(id, volume.Ready, volume.Fenced) }
func (d disk) Activate(id volume.ID) error { return d.turn(id, volume.Ready, volume.Arrived) }
func (d disk) DeleteIncoming(id volume.ID) error {
	return d.turn(id, "", volume.Incoming, volume.Arrived)
}
func (d disk) TrashAsSpare(id volume.ID) error {
	return d.giveUp(id, true, volume.Fenced, volume.Arrived)
}
func (d disk) TrashReverted(id volume.ID) error { return d.giveUp(id, false, volume.Ready) }

func (d disk) giveUp(id volume.ID, spare bool, from ...volume.State) error {
	return d.write(d.ctx, func() error {
		v := d.w.data[id]
		switch {
		case v == nil:
			return nil
		case !d.w.online(v):
			return volume.ErrOffline.Errorf("the disk of volume %s is offline", id)
		case !slices.Contains(from, v.State) || d.w.mounted(id) || !spare && v.Move == "":
			return volume.ErrRefused.Errorf("volume %s is %s", id, v.State)
		}
		delete(d.w.data, id)
		v.Spare, d.w.trash = spare && !v.Diverged, append(d.w.trash, v)
		d.checkServedElsewhere(v)
		return nil
	})
}

func (d disk) checkServedElsewhere(v *stored) {
	for _, other := range d.w.data {
		if other.Name == v.Name && other.State.InService() {
			return
		}
	}
	d.w.fail("%s gave up %s, of which no other copy is in service", d.name, v.Name)
}

func (d disk) Describe(source engine.Source) (found engine.Volume, err error) {
	d.w.do(func() {
		var v *stored
		switch v, err = d.get(source.ID); {
		case err != nil:
		case v.State == volume.Incoming || v.State == volume.Standby:
			err = volume.ErrNotFound.Errorf("no volume %s", v.ID)
		case v.State == volume.Arrived:
			err = volume.ErrRefused.Errorf("volume %s is being moved", v.ID)
		default:
			found = v.describe()
		}
	})
	return found, err
}

func (d disk) Moving() []engine.Volume {
	return d.list(func(v *stored) bool { return v.State.Moving() })
}

func (d disk) MovedIn() []engine.Volume {
	return d.list(func(v *stored) bool { return v.State == volume.Ready && v.Move != "" })
}

func (d disk) list(wanted func(*stored) bool) (all []engine.Volume) {
	d.w.do(func() {
		for _, v := range d.w.data {
			if v.node == d.name && d.w.online(v) && wanted(v) {
				all = append(all, v.describe())
			}
		}
	})
	return all
}

func (d disk) CreateIncoming(ctx context.Context, a engine.IncomingRequest) (found engine.Volume, err error) {
	err = d.write(ctx, func() error {
		for _, v := range d.w.data {
			if v.node == d.name && v.Name == a.Source.Name && d.w.online(v) {
				found = v.describe()
				switch {
				case v.Move == a.Move:
					return nil
				case v.State != volume.Ready:
					return volume.ErrBusy.Errorf("an earlier volume named %q is still %s", v.Name, v.State)
				}
				return volume.ErrExists.Errorf("node %s has another volume named %s", d.name, v.Name)
			}
		}
		if d.w.diskFault != nil {
			return d.w.diskFault
		}
		v := d.w.store(d.name, a.Source.Name)
		v.State, v.Move, v.Source = volume.Incoming, a.Move, a.Source.ID
		found = v.describe()
		return nil
	})
	return found, err
}

type message struct {
	Records int
	Last    bool
	Ballast []byte
}

func (d disk) SendMove(ctx context.Context, id volume.ID, conn io.ReadWriteCloser, watcher engine.MoveWatcher) error {
	defer conn.Close()
	var m message
	d.w.do(func() { m.Ballast = make([]byte, d.w.ballast) })
	for stage := engine.MoveCopying; ; stage = engine.MoveCaughtUp {
		if err := d.read(ctx, func() error {
			v, err := d.get(id)
			if err == nil {
				seen := d.w.mounted(id) && d.w.mounts[d.w.hostPathPod] == nil
				m.Records, m.Last = v.records, v.State == volume.Fenced && !seen &&
					(!v.Adopted || watcher.PodsStopped())
			}
			return err
		}); err != nil {
			return err
		}
		if m.Last {
			stage = engine.MoveLastPass
		}
		watcher.Stage(stage)
		if err := json.NewEncoder(conn).Encode(m); err != nil {
			return err
		}
		if _, err := conn.Read(make([]byte, 1)); err != nil || m.Last {
			return err
		}
		m.Ballast = nil
		sleep(ctx, 500*time.Millisecond)
	}
}

func (d disk) Receive(ctx context.Context, id volume.ID, conn io.ReadWriteCloser) error {
	defer conn.Close()
	var v *stored
	var err error
	var whole bool
	d.w.do(func() {
		v, err = d.get(id)
		whole = err == nil && v.State != volume.Incoming
	})
	if err != nil || whole {
		return err
	}
	for lines := bufio.NewReader(conn); ; {
		var m message
		line, err := lines.ReadBytes('\n')
		if err != nil {
			return err
		}
		if err := json.Unmarshal(line, &m); err != nil {
			return err
		}
		if m.Last {
			err = d.write(ctx, func() error {
				d.w.data[id].records, d.w.data[id].State = m.Records, volume.Arrived
				return nil
			})
		}
		if err == nil {
			_, err = conn.Write([]byte{0})
		}
		if err != nil || m.Last {
			return err
		}
	}
}

func (p *process) reach(ctx context.Context, node string) (peer *process, err error) {
	err = p.read(ctx, func() error {
		if peer = p.w.running[node]; peer == nil {
			return volume.ErrOffline.Errorf("cannot reach node %s", node)
		}
		return nil
	})
	return peer, err
}

func (p *process) NodeName(_ context.Context, value string) (string, error) { return value, nil }

func (p *process) Describe(ctx context.Context, node string, r nodeapi.MoveRequest) (nodeapi.MoveSource, error) {
	peer, err := p.reach(ctx, node)
	if err != nil {
		return nodeapi.MoveSource{}, err
	}
	return peer.agent.Describe(p.name, r)
}

func (p *process) InService(ctx context.Context, node string, id volume.ID) (bool, error) {
	peer, err := p.reach(ctx, node)
	return err == nil && peer.agent.InService(id), err
}

func (p *process) Send(ctx context.Context, node string, r nodeapi.MoveRequest) (io.ReadWriteCloser, error) {
	peer, err := p.reach(ctx, node)
	if err != nil {
		return nil, err
	}
	send, err := peer.agent.Send(p.name, r)
	if err != nil {
		return nil, err
	}
	near, far := net.Pipe()
	p.w.goroutines.Go(func() { _ = send(peer.ctx, far) })
	return near, nil
}
