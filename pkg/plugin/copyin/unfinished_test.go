package copyin

import (
	"context"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/explain"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// wantKnownToOthers checks what other commands make of the copy of claim "data" that a dead command may have left.
func (w *world) wantKnownToOthers(finish, cancel string) {
	w.t.Helper()
	ctx, c := context.Background(), inventory.Cluster{Kube: w.kube, API: w.api, Nodes: w, Timeout: nodeTimeout}
	records, err := w.request(nil).unfinished(ctx)
	if w.must(err); len(records) == 0 {
		return
	}
	o := w.read()
	reason := explain.CopyUnfinished
	claimReport, err := explain.Claim(ctx, c, "shop", "data")
	w.must(err)
	reports := []*explain.Report{claimReport}
	if find(o.claims, "shop", "data").Status.Phase == corev1.ClaimLost {
		podReport, err := explain.Pod(ctx, c, "shop", "db-0")
		w.must(err)
		reason, reports = explain.StoppedForCopy, append(reports, podReport)
	}
	for _, report := range reports {
		i := slices.IndexFunc(report.Findings, func(f explain.Finding) bool { return f.Reason == reason })
		if i < 0 || report.Findings[i].Command != finish ||
			reason == explain.StoppedForCopy && len(report.Findings) > 1 ||
			strings.Contains(report.Findings[i].Details[0], "`"+cancel+"`") == records[0].Committed {
			w.t.Errorf("%s %s is explained as %+v", report.Kind, report.Name, report.Findings)
		}
	}
	e := records[0].Entries[0]
	for _, pv := range []*corev1.PersistentVolume{e.Old, e.New} {
		if pv != nil && pvinfo.ID(pv) != "" {
			var held inventory.Record
			if held.ID = pvinfo.ID(pv); c.CheckUnowned(ctx, held) == nil {
				w.t.Errorf("volume %s counts as an orphan", held.ID)
			}
		}
	}
	for i := range o.pvs {
		pv := &o.pvs[i]
		name := pvinfo.Claim(pv)
		if pvinfo.ID(pv) != "" && name != (volume.Claim{Namespace: "shop", Name: "data"}) && !isKept(pv, e.ClaimUID) &&
			pvinfo.CheckNoCopy(pv, find(o.claims, name.Namespace, name.Name)) == nil {
			w.t.Errorf("nothing keeps PV %s from being moved", pv.Name)
		}
	}
}

func TestOtherCommandsKnowACopyThatDiedAtEveryStep(t *testing.T) {
	const forth = "kubectl localpath adopt --copy data -n shop"
	const back = "kubectl localpath adopt --copy data --undo -n shop"
	t.Run("a copy", func(t *testing.T) {
		atEachWrite(t, []string{"data"}, func(w *world, at int) bool {
			defer w.wantKnownToOthers(forth, back)
			return dies(w, at, func(f fault) *Request { return w.request(f, "data") })
		})
	})
	t.Run("an undo", func(t *testing.T) {
		atEachWrite(t, []string{"data"}, func(w *world, at int) bool {
			w.must(w.run(w.request(nil, "data")))
			defer w.wantKnownToOthers(back, forth)
			return dies(w, at, func(f fault) *Request { return undo(w.request(f, "data")) })
		})
	})
}
