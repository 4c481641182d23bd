package adopt

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// parallelSwaps is also how many claims can be Lost at once.
const parallelSwaps = 4

func (m *Migration) applyVolumes(ctx context.Context, volumes []*Volume, finished func(string, Outcome)) {
	var reporting sync.Mutex
	var swaps errgroup.Group
	swaps.SetLimit(parallelSwaps)
	for _, v := range volumes {
		if v.Status != Planned {
			continue
		}
		swaps.Go(func() error {
			if err := ctx.Err(); err != nil {
				return err
			}
			v.Reason = ""
			err := m.applyVolume(ctx, v)
			if err != nil && ctx.Err() != nil {
				return err
			}
			reporting.Lock()
			defer reporting.Unlock()
			v.end(err)
			finished(v.Name(), v.Outcome)
			return nil
		})
	}
	_ = swaps.Wait() // it fails only as ctx does
}

// applyVolume keeps the node's record for as long as any PV can name it: from before an adoption until after an undo.
func (m *Migration) applyVolume(ctx context.Context, v *Volume) (err error) {
	switch {
	case v.journal != nil && m.Undo:
		err = m.grantHandback(ctx, v.journal.Spec.New)
	case v.journal != nil:
	case !m.Undo:
		v.journal, err = m.beginAdoption(ctx, v)
	case v.handedBack != nil:
		if err = m.grantHandback(ctx, v.handedBack); err == nil {
			v.journal, err = m.swaps().Begin(ctx, v1alpha1.OperationUndo, v.old, v.handedBack)
		}
	}
	if err != nil {
		return err
	}
	if v.journal != nil {
		pv, err := m.swaps().Wait(ctx, v.journal)
		refused := errors.As(err, new(pvswap.RefusalError))
		if m.Undo && (err == nil || refused) {
			m.revokeHandback(ctx, v.PV)
		}
		if !m.Undo && refused {
			return errors.Join(err, m.disown(ctx, v, volume.ID(v.journal.Spec.New.Spec.CSI.VolumeHandle)))
		}
		if err != nil {
			return err
		}
		if pv.Spec.PersistentVolumeReclaimPolicy != v.old.Spec.PersistentVolumeReclaimPolicy &&
			pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimRetain {
			v.Reason = "its claim was deleted meanwhile, so PV " + v.PV + " is left as Retain, with its data"
		}
	}
	if m.Undo {
		return m.disown(ctx, v, v.disown)
	}
	return nil
}

func (m *Migration) beginAdoption(ctx context.Context, v *Volume) (*pvswap.Replacement, error) {
	answers, err := m.askToAdopt(ctx, v.Node, v.adoption)
	if err != nil {
		return nil, err
	}
	if answers[0].Refusal != "" {
		return nil, errors.New(answers[0].Refusal)
	}
	replacement, err := adopted(v.old, v.Node, answers[0].Volume, v.adoption.Size)
	if err != nil {
		return nil, err
	}
	return m.swaps().Begin(ctx, v1alpha1.OperationAdopt, v.old, replacement)
}

// disown drops a record, unless another run has come to need it meanwhile.
func (m *Migration) disown(ctx context.Context, v *Volume, id volume.ID) error {
	cluster := m.swaps()
	if _, err := cluster.Replacements.Get(ctx, v.PV); !apierrors.IsNotFound(err) {
		return errors.Join(errors.New("the node's record stays, since the PV may be being replaced again"), err)
	}
	pv, err := cluster.Volumes.Get(ctx, v.PV)
	if err == nil && isOurs(pv) {
		return errors.New("the node's record stays, since the PV has been adopted again")
	}
	if err == nil || apierrors.IsNotFound(err) {
		err = m.runOn(ctx, v.Node, nodePatience, nil, nil, "disown", string(id))
	}
	if err != nil {
		return fmt.Errorf("the PV is local-path's, but the node's record stays until you run `adopt --undo` for it: %w",
			err)
	}
	return nil
}
