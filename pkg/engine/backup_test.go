package engine

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

// restorer looks for the backups of every claim.
type restorer FindBackup

func (r restorer) Plan(context.Context, Request) (FindBackup, error) { return FindBackup(r), nil }

func (n *node) restoreWith(find restorer) {
	n.options.Restorer = find
	n.restart()
}

func finding(b *Backup, err error) restorer {
	return func(context.Context, func(int64, int64)) (*Backup, error) { return b, err }
}

func (n *node) claimRequest(name string, parameters ...string) Request {
	request := n.request(name, mebibyte, at(name, parameters...)...)
	request.Class.Claim = volume.Claim{Namespace: "shop", Name: name}
	return request
}

func TestDataOnADiskComesBeforeABackup(t *testing.T) {
	n := newNode(t)
	n.options.Cluster = holdsEveryClaim{}
	n.restoreWith(finding(nil, errors.New("the backups were looked at")))
	request := n.claimRequest("v", "reuseDirectory", "true")
	_, err := n.Create(t.Context(), request)
	wantError(t, err, volume.ErrRefused, "elsewhere")
	testenv.Write(t, n.disk+"/v/data", "v")
	v, err := n.Create(t.Context(), request)
	testenv.Must(t, err)
	n.wantIntact(v)
}

func TestABackupComesBeforeASourceAndIsRestoredOnce(t *testing.T) {
	n := newNode(t)
	var done atomic.Int32
	n.restoreWith(finding(&Backup{Write: filling("v"), Line: "first", Done: func() { done.Add(1) }}, nil))
	request := n.claimRequest("v")
	request.Source = Source{ID: n.create("source").ID}
	v, err := n.Create(t.Context(), request)
	testenv.Must(t, err)
	n.restoreWith(finding(nil, errors.New("the backups were looked at again")))
	if again, err := n.Create(t.Context(), request); err != nil || again.ID != v.ID || again.History.Line != "first" ||
		done.Load() != 1 {
		t.Fatalf("after %d restores a repeat gave %+v: %v", done.Load(), again.Volume, err)
	}
	n.wantIntact(v)

	n.restoreWith(finding(nil, nil))
	request.Name, request.Class = "clone", n.claimRequest("clone").Class
	clone, err := n.Create(t.Context(), request)
	testenv.Must(t, err)
	testenv.WantFile(t, clone.HostPath()+"/data", "source")
}

func TestAClaimWhoseBackupCannotBeRestoredGetsNoVolume(t *testing.T) {
	n := startApart(t)
	away := volume.ErrOffline.Errorf("the bucket is away")
	unwritten := func(context.Context, tree.Place, func(int64, bool) error) error {
		return errors.New("it was written")
	}
	torn := func(ctx context.Context, to tree.Place, reserve func(int64, bool) error) error {
		return errors.Join(filling("half")(ctx, to, reserve), away)
	}
	of := func(p volume.Point) restorer { return finding(&Backup{Point: p, Write: unwritten}, nil) }
	for _, c := range []struct {
		find   restorer
		kind   volume.Kind
		phrase string
	}{
		{finding(nil, away), volume.ErrOffline, "bucket"},
		{finding(&Backup{Write: unwritten}, away), volume.ErrOffline, "bucket"},
		{finding(&Backup{Write: torn}, nil), volume.ErrOffline, "bucket"},
		{of(volume.Point{Size: 8 * mebibyte, Bytes: 4 * mebibyte}), volume.ErrOutOfRange, "request of"},
		{of(volume.Point{Size: mebibyte, Bytes: 1 << 30}), volume.ErrNoSpace, volume.FormatBytes(1 << 30)},
		{of(volume.Point{Block: true}), volume.ErrInvalid, "volumeMode"},
	} {
		n.restoreWith(c.find)
		_, err := n.Create(t.Context(), n.claimRequest("v"))
		wantError(t, err, c.kind, c.phrase)
		n.wantOnly()
	}
}

func TestALongRestoreAnswersWithItsProgress(t *testing.T) {
	n, proceed := newNode(t), make(chan struct{})
	n.restoreWith(func(_ context.Context, progress func(int64, int64)) (*Backup, error) {
		return &Backup{Write: func(ctx context.Context, to tree.Place, reserve func(int64, bool) error) error {
			progress(mebibyte, 4*mebibyte)
			select {
			case <-proceed:
			case <-ctx.Done():
			}
			return filling("v")(ctx, to, reserve)
		}}, nil
	})
	want := volume.FormatBytes(mebibyte) + " of " + volume.FormatBytes(4*mebibyte)
	testenv.Eventually(t, func() error {
		ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
		defer cancel()
		_, err := n.Create(ctx, n.claimRequest("v"))
		if wantError(t, err, volume.ErrBusy); strings.Contains(err.Error(), want) {
			return nil
		}
		return err
	})
	close(proceed)
	v, err := n.Create(t.Context(), n.claimRequest("v"))
	testenv.Must(t, err)
	n.wantIntact(v)
}

func TestARestoreSurvivesAFaultAtEveryStep(t *testing.T) {
	atEveryStep(t, func(n *node, during func(func())) {
		n.restoreWith(finding(&Backup{Write: filling("v")}, nil))
		var first, again Volume
		var err error
		during(func() { first, err = n.Create(n.t.Context(), n.claimRequest("v")) })
		for _, v := range n.List() {
			n.wantIntact(v)
		}
		testenv.Eventually(n.t, func() (err error) {
			again, err = n.Create(n.t.Context(), n.claimRequest("v"))
			return err
		})
		if err == nil && again.ID != first.ID {
			n.t.Errorf("acknowledged %s, then answered %s", first.ID, again.ID)
		}
		n.wantIntact(again)
		n.wantOnly("v")
	})
}
