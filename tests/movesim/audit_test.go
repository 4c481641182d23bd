package movesim

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// A standby reads the Lease only after a missed ping, so it may miss one renewal.
const missedRenewal = leaseEvery + 3*v1alpha1.PingInterval

// audit has the rules that hold at every instant in a fleet.
type audit struct {
	// ledger has each acknowledged write. A volume's data is the number of its last.
	ledger      []record
	backup      int
	substitutes map[volume.ID]bool
	replaced    map[volume.ID]*stored // by a move that is committed
	diverged    map[volume.ID]bool    // the same, by a failover
	audited     map[types.UID]bool
	lied        bool // a machine that runs was tainted or deleted
	failovers   int
	story       []string
}

// record is one write to all of the pod's volumes.
type record struct {
	at     time.Time
	node   string
	before int
	unseen bool // its node gave the cluster no sign of life
	free   bool // it needed no permit
}

func newAudit() audit {
	return audit{
		ledger: []record{{at: time.Now()}}, substitutes: map[volume.ID]bool{}, replaced: map[volume.ID]*stored{},
		diverged: map[volume.ID]bool{}, audited: map[types.UID]bool{},
	}
}

func (f *fleet) broken(format string, args ...any) {
	if !f.t.Failed() {
		f.fail("%s\n%s", fmt.Sprintf(format, args...), f.describe())
	}
}

// writing gives the volumes of each of a machine's pods that is neither dead nor frozen.
func (f *fleet) writing(m *machine) (pods [][]volume.ID) {
	for uid, c := range m.pods {
		until, guarded := m.permits[string(uid)]
		if ids := f.mounts[uid]; ids != nil && !c.stopped && c.killed.IsZero() && !f.offline[ids[0].Disk()] &&
			(!guarded || time.Now().Before(until)) {
			pods = append(pods, ids)
		}
	}
	return pods
}

func (f *fleet) writeRecord() {
	f.checkSilence()
	var writers []string
	for _, name := range f.names {
		for _, ids := range f.writing(f.machines[name]) {
			writers = append(writers, name)
			f.write(f.machines[name], ids)
		}
	}
	if len(slices.Compact(writers)) > 1 && !f.lied {
		f.broken("pods write on %v at once", writers)
	}
}

func (f *fleet) write(m *machine, ids []volume.ID) {
	before := f.data[ids[0]].records
	for _, id := range ids {
		v := f.data[id]
		switch {
		case v.torn || v.records != before:
			f.broken("the pod has found %s torn, or at another instant than the rest of its group", id)
		case f.replaced[id] != nil && (!f.lied || !f.diverged[id]):
			f.broken("the pod writes to %s, which has been replaced", id)
		}
		v.records = len(f.ledger)
	}
	f.ledger = append(f.ledger, record{
		at: time.Now(), node: m.name, before: before, unseen: !f.renews(m), free: len(m.permits) == 0,
	})
}

// lacks gives the records of one volume's data that another's has not, the latest first.
func (f *fleet) lacks(copied, source int) (lost []record) {
	for ; source > copied; source = f.ledger[source].before {
		lost = append(lost, f.ledger[source])
	}
	if source != copied {
		f.broken("record %d is of another history than its source", copied)
	}
	return lost
}

// checkSilence goes by the promotion, since the commit may follow that at any time.
func (f *fleet) checkSilence() {
	for _, m := range f.volumeMoves {
		if m.Spec.Failover != v1alpha1.CauseSilent || m.Status.Phase != v1alpha1.MovePromoting {
			continue
		}
		for _, v := range f.data {
			if v.State == volume.Arrived && strings.HasPrefix(v.Move, m.ID()) &&
				f.writing(f.machines[m.Status.From]) != nil {
				f.broken("%s has promoted a standby on silence while a pod can write", m.Name)
			}
		}
	}
}

func (f *fleet) checkCommits() {
	f.checkSilence()
	for _, m := range f.volumeMoves {
		if !m.Status.Committed() || f.audited[m.UID] {
			continue
		}
		if f.audited[m.UID] = true; m.Spec.Failover != "" {
			f.failovers++
		}
		for _, v := range m.Status.Volumes {
			source, copied := f.data[v.Source], f.data[v.Copy.ID]
			if source == nil || copied == nil || copied.torn || copied.State != volume.Arrived {
				f.broken("%s is committed from %+v to %+v", m.Name, source, copied)
				return
			}
			f.replaced[v.Source] = source
			f.diverged[v.Source] = m.Spec.Failover != "" && m.Spec.Failover != v1alpha1.CauseDrained
			if m.Spec.Failover == "" || v.Content == v1alpha1.ContentStandby {
				f.checkLoss(m, f.lacks(copied.records, source.records))
			}
		}
	}
}

// checkLoss holds a failover to the instant and the loss that it states. The loss ends at the last sign of life.
func (f *fleet) checkLoss(m *v1alpha1.VolumeMove, lost []record) {
	if len(lost) == 0 {
		return
	}
	instant := m.Status.Instant.Add(-f.machines[m.Spec.To].offset)
	loss := time.Duration(m.Status.LossSeconds) * time.Second
	end, first := instant.Add(loss+time.Second), lost[len(lost)-1]
	permit := v1alpha1.PermitLength + f.machines[m.Status.From].overrun
	seen := slices.DeleteFunc(slices.Clone(lost), func(r record) bool { return r.unseen })
	missed := int(missedRenewal / fleetTick) // in writes, since a disk may come back just before its node dies
	switch {
	case m.Spec.Failover == "":
		f.broken("%s has lost %d records", m.Name, len(lost))
	case first.at.Before(instant):
		f.broken("%s claims the data of %s, and lacks a record of %s", m.Name, instant, first.at)
	case m.Status.LossSeconds > *m.Spec.MaxLossSeconds:
		f.broken("%s has lost more than maxDataLoss", m.Name)
	case f.lied:
	case len(seen) > missed && seen[missed].at.After(end),
		m.Spec.Failover == v1alpha1.CauseSilent && !slices.ContainsFunc(lost, func(r record) bool { return r.free }) &&
			time.Duration(len(lost))*fleetTick > loss+missedRenewal+permit:
		f.broken("%s states a loss of %s, and has lost %s", m.Name, loss, lost[0].at.Sub(instant))
	}
}

// checkAges holds each primary to the age that it shows.
func (f *fleet) checkAges() {
	for sleep(f.ctx, 3*time.Second) {
		for _, name := range f.names {
			var d *driver
			f.do(func() { d = f.machines[name].driver })
			shown, _ := d.standbys.Describe()
			f.do(func() {
				for id, standby := range shown {
					source, copied := f.data[id], f.standbyOn(standby.Node, id)
					if standby.Instant.IsZero() || source == nil || copied == nil || copied.Standby.Whole == nil {
						continue
					}
					lost := f.lacks(copied.records, source.records)
					if len(lost) > 0 && time.Since(lost[len(lost)-1].at).Seconds() > standby.AgeSeconds+0.1 {
						f.broken("%s shows an age of %.1fs, and its standby is older", name, standby.AgeSeconds)
					}
				}
			})
		}
	}
}

// checkOldData finds each volume that was replaced: at its place, or in a trash that keeps what it alone has.
func (f *fleet) checkOldData() {
	for id, v := range f.replaced {
		if f.data[id] == nil && (!slices.Contains(f.trash, v) || f.diverged[id] && v.Spare) {
			f.broken("the old volume %s is erased, or will be", id)
		}
	}
}

func (f *fleet) longestGap(from int) (gap time.Duration) {
	last := f.ledger[from].at
	for _, r := range f.ledger[from:] {
		gap, last = max(gap, r.at.Sub(last)), r.at
	}
	return max(gap, time.Since(last))
}
