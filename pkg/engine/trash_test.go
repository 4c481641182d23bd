package engine

import (
	"errors"
	"fmt"
	"testing"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func TestDeletedDataIsKeptForItsTime(t *testing.T) {
	n := startNode(t)
	brief, hour, archived := n.create("brief", "keepDeletedFor", "1s"), n.create("hour", "keepDeletedFor",
		"1h"), n.create("archived", "archiveOnDelete", "true")
	testenv.Must(t, errors.Join(n.Delete(brief.ID), n.Delete(hour.ID), n.Delete(archived.ID), n.Delete(hour.ID)))
	n.restart()
	testenv.Eventually(t, func() error {
		if trash, d := n.Trash(), n.Disks()[0]; len(trash) != 2 || trash[0].UsedBytes == 0 || d.Purges != 0 ||
			d.Trashed == 0 {
			return fmt.Errorf("the trash holds %v, of %+v", trash, d)
		}
		return nil
	})
	_, err := n.Restore(t.Context(), brief.ID)
	wantError(t, err, volume.ErrNotFound)
	for range 2 {
		_, err = n.Restore(t.Context(), hour.ID)
		testenv.Must(t, err)
	}
	wantError(t, n.Purge(hour.ID), volume.ErrRefused)
	testenv.Must(t, errors.Join(n.Purge(archived.ID), n.Purge(archived.ID)))
	n.restart()
	n.wantOnly("hour")
	n.wantIntact(hour)
}

func TestARestoredVolumeGivesWayToTheOneAtItsPath(t *testing.T) {
	n := startNode(t)
	old := n.create("old", at("ns/claim", "keepDeletedFor", "1h")...)
	testenv.Must(t, n.Delete(old.ID))
	successor := n.create("successor", at("ns/claim")...)
	restored, err := n.Restore(t.Context(), old.ID)
	testenv.Must(t, err)
	n.restart()
	n.wantIntact(restored)
	n.wantIntact(successor)
}

func TestAnImageIsRestoredWhole(t *testing.T) {
	testenv.NeedRoot(t)
	n := startNode(t)
	v, err := n.tryCreate("v", 8*mebibyte, "sizeLimit", "hard", "keepDeletedFor", "1h")
	testenv.Must(t, err)
	testenv.Write(t, n.mount(v, "t")+"/data", "kept")
	testenv.Must(t, errors.Join(n.Unpublish(v.ID, n.target("t")), n.Delete(v.ID)))
	_, err = n.Restore(t.Context(), v.ID)
	testenv.Must(t, err)
	testenv.WantFile(t, n.mount(v, "t")+"/data", "kept")
}

func TestKeptDataSurvivesAFaultAtEveryStep(t *testing.T) {
	atEveryStep(t, func(n *node, during func(func())) {
		v := n.create("v", "keepDeletedFor", "1h")
		restore := func() error { _, err := n.Restore(n.t.Context(), v.ID); return err }
		during(func() {
			if n.Delete(v.ID) == nil {
				_ = restore()
			}
		})
		testenv.Eventually(n.t, restore)
		n.restart()
		n.wantOnly("v")
		n.wantIntact(v)
	})
}

func TestAHalfPurgedVolumeIsNeverRestored(t *testing.T) {
	atEveryStep(t, func(n *node, during func(func())) {
		v := n.create("v", "archiveOnDelete", "true")
		testenv.Must(n.t, n.Delete(v.ID))
		var purged error
		during(func() { purged = n.Purge(v.ID) })
		if _, err := n.Restore(n.t.Context(), v.ID); err != nil {
			n.wantOnly()
		} else if n.wantIntact(v); purged == nil {
			n.t.Error("an acknowledged purge came undone")
		}
	})
}
