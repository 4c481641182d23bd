// Package upgrade takes over the moves and PV replacements that v0.1.0 has begun, which it kept in ConfigMaps.
//
// A ConfigMap goes through these states, and each step can be repeated:
//
//	frozen    its version is raised, so v0.1.0's controller, nodes and plugin leave it and its volumes as they are
//	imported  a custom resource has all that it says, and it has v1alpha1.ImportedAnnotation
//	deleted   that resource has ended
//
// It stays until the end because a node of v0.1.0 would take its absence for the end of the move, and lift its fence.
// The controller acts only on reports of upgraded nodes, so a move goes forward once both of its nodes are.
package upgrade

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
)

const (
	liveVersion   = `{"version":1,`
	frozenVersion = `{"version":2,`
)

// Importer imports the ConfigMaps of one namespace.
type Importer struct {
	Moves movestore.Store
	Swaps pvswap.Store
}

// Run imports until ctx ends.
func Run(ctx context.Context, client *kube.Client, namespace string) {
	importer := Importer{movestore.New(client, namespace), pvswap.New(client, namespace)}
	var one sync.Mutex
	client.ConfigMaps(namespace).Run(ctx, kube.Reconciler[*corev1.ConfigMap]{
		Job: "import an operation of v0.1.0",
		Reconcile: func(ctx context.Context, configMap *corev1.ConfigMap) error {
			if !metav1.HasLabel(configMap.ObjectMeta, v1alpha1.MoveConfigMapLabel) &&
				!metav1.HasLabel(configMap.ObjectMeta, v1alpha1.ReplacementConfigMapLabel) {
				return nil
			}
			one.Lock()
			defer one.Unlock()
			return importer.Import(ctx)
		},
		SlowestRetry: 2 * time.Second,
	})
}

// Import takes every ConfigMap as far as it can go now. It gives kube.ErrWaiting while one is left.
func (im Importer) Import(ctx context.Context) error {
	moves, err := im.freeze(ctx, v1alpha1.MoveConfigMapLabel, moveKey)
	if err != nil {
		return err
	}
	replacements, err := im.freeze(ctx, v1alpha1.ReplacementConfigMapLabel, replacementKey)
	if err != nil {
		return err
	}
	// The order is: moves with no status, then their locks, then the status. A lock whose move is missing would be
	// released, and a move that has a status but no locks would be undone.
	var failures []error
	locksFailed := map[string]bool{}
	for _, configMap := range moves {
		if m, err := readMove(configMap); err == nil && !v1alpha1.Imported(configMap) {
			kube.SetInProgress(m, m.Status.Committed())
			m.Status = v1alpha1.VolumeMoveStatus{}
			if err := im.Moves.Moves.Create(ctx, m); kube.IgnoreExists(err) != nil {
				return err
			}
		}
	}
	for _, configMap := range replacements {
		r, err := readReplacement(configMap)
		if err == nil {
			err = im.importReplacement(ctx, configMap, r)
			locksFailed[r.Spec.Move] = locksFailed[r.Spec.Move] || err != nil
		}
		failures = append(failures, about(configMap, err))
	}
	for _, configMap := range moves {
		m, err := readMove(configMap)
		if err == nil && !locksFailed[m.Name] {
			err = im.importMove(ctx, configMap, m)
		}
		failures = append(failures, about(configMap, err))
	}
	if err := errors.Join(failures...); err != nil || len(failures) == 0 {
		return err
	}
	return kube.ErrWaiting
}

func about(configMap *corev1.ConfigMap, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("ConfigMap %s: %w", klog.KObj(configMap), err)
}

// freeze gives the ConfigMaps with a label, which nothing else changes from then on.
func (im Importer) freeze(ctx context.Context, label, key string) (frozen []*corev1.ConfigMap, _ error) {
	list, err := im.Moves.ConfigMaps.List(ctx, metav1.ListOptions{LabelSelector: label})
	if err != nil {
		return nil, err
	}
	for i := range list.Items {
		configMap := &list.Items[i]
		if rest, live := strings.CutPrefix(configMap.Data[key], liveVersion); live {
			configMap.Data[key] = frozenVersion + rest
			if err := im.Moves.ConfigMaps.Update(ctx, configMap); err != nil {
				return nil, err
			}
		}
		frozen = append(frozen, configMap)
	}
	return frozen, nil
}

func (im Importer) importMove(ctx context.Context, configMap *corev1.ConfigMap, wanted *v1alpha1.VolumeMove) error {
	m, err := im.Moves.Moves.Get(ctx, wanted.Name)
	if kube.IgnoreNotFound(err) != nil {
		return err
	}
	ended := err != nil || m.Status.Phase == v1alpha1.MoveEnded
	if !ended && m.Status.Phase == "" {
		m.Status = wanted.Status
		if err := im.Moves.Moves.UpdateStatus(ctx, m); err != nil {
			return err
		}
	}
	return im.finish(ctx, configMap, ended)
}

func (im Importer) importReplacement(
	ctx context.Context, configMap *corev1.ConfigMap, wanted *pvswap.Replacement,
) error {
	if !wanted.Active() {
		return im.finish(ctx, configMap, true)
	}
	r, err := im.Swaps.Replacements.Get(ctx, wanted.Name)
	if kube.IgnoreNotFound(err) != nil {
		return err
	}
	ours := err == nil && r.Annotations[v1alpha1.ImportedAnnotation] == string(configMap.UID)
	if v1alpha1.Imported(configMap) {
		return im.finish(ctx, configMap, !ours || !r.Active())
	}
	if err == nil && !ours && !r.Active() { // v0.1.0's plugin does not clear a refusal that is not in a ConfigMap
		if err := im.Swaps.Replacements.Delete(ctx, r); err != nil {
			return err
		}
	}
	if !ours {
		if r, err = im.create(ctx, wanted); err != nil {
			return err
		}
	}
	if len(r.Status.Conditions) == 0 {
		if err := im.Swaps.Enter(ctx, r, wanted.Status.Phase, ""); err != nil {
			return err
		}
	}
	return im.finish(ctx, configMap, false)
}

func (im Importer) create(ctx context.Context, wanted *pvswap.Replacement) (*pvswap.Replacement, error) {
	r := &pvswap.Replacement{ObjectMeta: wanted.ObjectMeta, Spec: wanted.Spec}
	kube.SetInProgress(r, wanted.Status.Phase != v1alpha1.ReplacementRequested)
	if err := im.Swaps.Replacements.Create(ctx, r); err != nil {
		return nil, err
	}
	return im.Swaps.Replacements.Get(ctx, r.Name)
}

// finish marks a ConfigMap as imported, or deletes it if its operation has ended.
func (im Importer) finish(ctx context.Context, configMap *corev1.ConfigMap, ended bool) error {
	if ended {
		return kube.IgnoreNotFound(im.Moves.ConfigMaps.Delete(ctx, configMap))
	}
	if v1alpha1.Imported(configMap) {
		return nil
	}
	klog.InfoS("Took over an operation of v0.1.0", "configMap", klog.KObj(configMap))
	metav1.SetMetaDataAnnotation(&configMap.ObjectMeta, v1alpha1.ImportedAnnotation, string(configMap.UID))
	return im.Moves.ConfigMaps.Update(ctx, configMap)
}
