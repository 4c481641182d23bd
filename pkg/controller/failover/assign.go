package failover

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/placement"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// barredTimeout keeps a whole standby where it is while its node is only full or tainted for a moment.
const barredTimeout = 2 * time.Minute

// review is one look at all assignments, with a fresh reading.
type review struct {
	*assigner
	now       *cluster
	load      map[string]int  // standbys by node
	tokens    map[string]bool // that a group has kept
	wasBarred map[string]time.Time
}

func (a *assigner) review(ctx context.Context, now *cluster) (failures error) {
	r := &review{assigner: a, now: now, load: map[string]int{}, tokens: map[string]bool{}, wasBarred: a.barred}
	a.barred = map[string]time.Time{}
	for _, v := range now.volumes {
		if v.assigned() {
			r.load[v.standby.Node]++
		}
	}
	for _, tied := range now.groups() {
		if ctx.Err() != nil {
			return ctx.Err()
		}
		if !slices.ContainsFunc(tied, func(v *subject) bool { return a.frozen(now, v) }) {
			failures = errors.Join(failures, r.settle(ctx, tied))
		}
	}
	return failures
}

// groups gives the volumes that pods tie together, where one has or wants a standby. Volumes that no pod has at the
// moment stay as they were grouped.
func (c *cluster) groups() (groups [][]*subject) {
	done := map[*subject]bool{}
	for _, used := range []bool{true, false} {
		find := c.survey.Together
		if used {
			find = c.survey.Tied
		}
		for _, v := range c.volumes {
			if done[v] || c.survey.Used(v.pv.Name) != used ||
				v.policy.Standby == 0 && v.pv.Annotations[v1alpha1.StandbyAnnotation] == "" {
				continue
			}
			pvs, err := find(v.pv.Name)
			if err != nil { // it is in a move or a copy
				continue
			}
			group := slices.DeleteFunc(c.subjects(pvs), func(other *subject) bool { return done[other] })
			for _, member := range group {
				done[member] = true
			}
			groups = append(groups, group)
		}
	}
	return groups
}

// age is what a volume asks for. A mistake in the settings, or a class that is being replaced, takes no standby away.
func (v *subject) age() time.Duration {
	if v.policy.Standby == 0 && v.unsure && v.current && !v.policy.NoStandby {
		return v.standby.Age()
	}
	return v.policy.Standby
}

func (v *subject) joins() bool {
	return v.age() > 0 || v.claim != nil && !v.policy.NoStandby && v.policy.OnNodeLoss == volume.Wait
}

// wish is an assignment without its place. It has no group if no claim asks for a standby.
func wish(tied []*subject) (want v1alpha1.Assignment, members []*subject) {
	manual := false
	for _, v := range tied {
		if !v.joins() {
			continue
		}
		members, want.Group = append(members, v), append(want.Group, v.pv.Name)
		if age := int64(v.age() / time.Second); age > 0 && (want.AgeSeconds == 0 || age < want.AgeSeconds) {
			want.AgeSeconds = age
		}
		want.Auto = want.Auto || v.policy.Failover == volume.FailoverAuto
		manual = manual || v.policy.Failover == volume.FailoverManual
	}
	if want.Auto = want.Auto && !manual; want.AgeSeconds == 0 {
		return v1alpha1.Assignment{}, nil
	}
	return want, members
}

func (r *review) settle(ctx context.Context, tied []*subject) error {
	want, members := wish(tied)
	if members != nil {
		want.Node, want.Token, want.Problem = r.place(ctx, tied, members)
		r.tokens[want.Token] = true
	}
	for _, v := range tied {
		var text []byte
		if want.Volume = v.id; slices.Contains(members, v) {
			text, _ = json.Marshal(want) // it has only plain fields
			r.load[want.Node]++
		}
		if v.assigned() {
			r.load[v.standby.Node]--
		}
		if err := r.write(ctx, v, string(text)); err != nil {
			return err
		}
	}
	return nil
}

// place keeps a standby that is well, and also a whole one that has nowhere better to go.
func (r *review) place(ctx context.Context, tied, members []*subject) (node, token, problem string) {
	placed := slices.DeleteFunc(slices.Clone(members), func(v *subject) bool { return !v.assigned() })
	slices.SortStableFunc(placed, func(a, b *subject) int { return first(r.now.whole(a), r.now.whole(b)) })
	faults := map[string]string{}
	for _, v := range placed {
		if faults[v.standby.Node] = r.fault(tied, v); faults[v.standby.Node] == "" {
			return v.standby.Node, r.keepToken(v), ""
		}
	}
	node, err := r.now.survey.Choose(volumesOf(tied), placement.Preference{
		Unfit: func(node string) string { return cmp.Or(faults[node], r.now.unfit(node), r.refused(members, node)) },
		Compare: func(a, b string) int {
			return cmp.Or(r.now.nearness(members, b)-r.now.nearness(members, a), r.load[a]-r.load[b])
		},
	})
	switch {
	case err == nil:
		return node, newToken(), ""
	case len(placed) == 0 || !r.now.whole(placed[0]):
		return "", "", "no node can keep one: " + err.Error()
	}
	kept := placed[0]
	for _, v := range members {
		r.warn(ctx, v, volume.EventUnprotected, fmt.Sprintf("The standby on node %s may be of no use (%s), "+
			"and no other node can keep one", kept.standby.Node, faults[kept.standby.Node]))
	}
	return kept.standby.Node, r.keepToken(kept), ""
}

func newToken() string { return strings.ToLower(rand.Text()[:16]) }

// keepToken gives a new one to the second half of a group that has split.
func (r *review) keepToken(v *subject) string {
	if v.standby.Token == "" || r.tokens[v.standby.Token] {
		return newToken()
	}
	return v.standby.Token
}

// fault says why a group's standbys should not be where that of one member is.
func (r *review) fault(tied []*subject, member *subject) string {
	node, token := member.standby.Node, member.standby.Token
	if node == member.node {
		return "it has the volume itself"
	}
	for _, v := range tied {
		if why := r.trouble(r.now, v); why != "" && v.standby.Node == node {
			return why
		}
	}
	if !schedule.Ready(r.now.nodes[node]) {
		return ""
	}
	why := r.now.survey.Obstacle(volumesOf(tied), node)
	if why == "" {
		return ""
	}
	r.barred[token] = cmp.Or(r.wasBarred[token], time.Now())
	// The nodes notice one by one that a share's server has gone, or is back.
	mayPass := r.now.whole(member) || r.now.survey.ShareObstacle(volumesOf(tied), node) != ""
	if mayPass && time.Since(r.barred[token]) < barredTimeout {
		return ""
	}
	return why
}

func (r *review) refused(members []*subject, node string) (why string) {
	for _, v := range members {
		why = cmp.Or(why, r.refusals[[2]string{v.pv.Name, node}].why)
	}
	return why
}

// nearness is greater for a node that is likely to have more of the data already.
func (c *cluster) nearness(members []*subject, node string) (score int) {
	for _, v := range members {
		if !v.current && v.standby.Node == node || c.status(node).Standbys[v.pv.Name].Whole {
			score += 2
		}
		if slices.ContainsFunc(c.moves, func(m *v1alpha1.VolumeMove) bool {
			return m.Status.From == node && slices.ContainsFunc(m.Status.Volumes, func(moved v1alpha1.MoveVolume) bool {
				return moved.Copy.ID == v.id
			})
		}) {
			score++
		}
	}
	return score
}

// write sets a PV's assignment, or removes it for "". It leaves a PV that has changed to the next review.
func (r *review) write(ctx context.Context, v *subject, text string) error {
	if v.pv.Annotations[v1alpha1.StandbyAnnotation] == text {
		return nil
	}
	pv := v.pv.DeepCopy()
	if metav1.SetMetaDataAnnotation(&pv.ObjectMeta, v1alpha1.StandbyAnnotation, text); text == "" {
		delete(pv.Annotations, v1alpha1.StandbyAnnotation)
	}
	if err := r.Volumes.Update(ctx, pv); err != nil {
		return err
	}
	klog.InfoS("Assigned a standby", "pv", pv.Name, "claim", pvinfo.Claim(pv), "assignment", text)
	return nil
}
