package pvswap

import (
	"context"
	"encoding/json"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// A journal's backup is a PV that leads to no data. Unlike a ConfigMap it outlasts the driver's namespace, and unlike
// a claim it is out of a tenant's reach.
const (
	// BackupLabel is on every backup. The annotation of the same name holds the ConfigMap.
	BackupLabel  = volume.DriverName + "/journal"
	backupDriver = "journal." + volume.DriverName
)

// BackupName is the name of the PV that backs a journal up.
func BackupName(journal string) string { return ConfigMapName("localpath-journal-", journal) }

// BackupOf gives the journal that a PV is the backup of, or nil.
func BackupOf(pv *corev1.PersistentVolume) *corev1.ConfigMap {
	if pv.DeletionTimestamp != nil || pv.Spec.CSI == nil || pv.Spec.CSI.Driver != backupDriver {
		return nil
	}
	stored := &corev1.ConfigMap{}
	if json.Unmarshal([]byte(pv.Annotations[BackupLabel]), stored) != nil || pv.Name != BackupName(stored.Name) {
		return nil
	}
	return stored
}

// Backup has GetJournal make a ConfigMap again if it is deleted, until DropBackup.
func (c Cluster) Backup(ctx context.Context, stored *corev1.ConfigMap) error {
	meta := metav1.ObjectMeta{Name: stored.Name, Labels: stored.Labels}
	text, err := json.Marshal(corev1.ConfigMap{ObjectMeta: meta, Data: stored.Data})
	if err != nil {
		return err
	}
	switch pv, err := c.Volumes.Get(ctx, BackupName(stored.Name)); {
	case apierrors.IsNotFound(err):
		return c.Volumes.Create(ctx, newBackup(BackupName(stored.Name), string(text)))
	case err != nil:
		return err
	case pv.DeletionTimestamp != nil:
		return fmt.Errorf("%w for PV %s to go", ErrWaiting, pv.Name)
	case pv.Annotations[BackupLabel] == string(text):
		return nil
	default:
		metav1.SetMetaDataAnnotation(&pv.ObjectMeta, BackupLabel, string(text))
		return c.Volumes.Update(ctx, pv)
	}
}

func newBackup(name, text string) *corev1.PersistentVolume {
	return &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{
			Name: name, Labels: map[string]string{BackupLabel: ""}, Annotations: map[string]string{BackupLabel: text},
		},
		Spec: corev1.PersistentVolumeSpec{
			Capacity:                      corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("1")},
			AccessModes:                   []corev1.PersistentVolumeAccessMode{corev1.ReadOnlyMany},
			PersistentVolumeReclaimPolicy: corev1.PersistentVolumeReclaimRetain,
			// No claim has this UID, so none can bind.
			ClaimRef: &corev1.ObjectReference{
				Namespace: metav1.NamespaceSystem, Name: "localpath-journal", UID: "none",
			},
			PersistentVolumeSource: corev1.PersistentVolumeSource{
				CSI: &corev1.CSIPersistentVolumeSource{Driver: backupDriver, VolumeHandle: name},
			},
		},
	}
}

// DropBackup comes before a journal ends.
func (c Cluster) DropBackup(ctx context.Context, journal string) error {
	pv, err := c.Volumes.Get(ctx, BackupName(journal))
	if err == nil && BackupOf(pv) != nil {
		err = c.Volumes.Delete(ctx, pv)
	}
	return ignoreNotFound(err)
}

// GetJournal reads a journal's ConfigMap, and makes it again if only its backup is left.
func (c Cluster) GetJournal(ctx context.Context, name string) (*corev1.ConfigMap, error) {
	// In this order, a journal that has ended is never taken for one that was deleted.
	stored, missing := c.Journals.Get(ctx, name)
	if !apierrors.IsNotFound(missing) {
		return stored, missing
	}
	pv, err := c.Volumes.Get(ctx, BackupName(name))
	if ignoreNotFound(err) != nil {
		return nil, err
	}
	if err != nil || BackupOf(pv) == nil {
		return nil, missing
	}
	// Neither error is wrapped: a NotFound would pass for the journal's end.
	if err := c.Journals.Create(ctx, BackupOf(pv)); err != nil && !apierrors.IsAlreadyExists(err) {
		return nil, fmt.Errorf("cannot make journal %s again from PV %s: %s", name, pv.Name, err.Error())
	}
	if stored, err = c.Journals.Get(ctx, name); err != nil {
		return nil, fmt.Errorf("cannot read journal %s, which was made again: %s", name, err.Error())
	}
	return stored, nil
}

// backup covers a replacement from its first change to the PV until its end. From phase removing, each later step
// finds out for itself whether it has been taken.
func (c Cluster) backup(ctx context.Context, j *Journal) error {
	saved := *j
	saved.Phase, saved.Hold = removing, j.token()
	stored, err := saved.encode()
	if err != nil {
		return err
	}
	return c.Backup(ctx, stored)
}

func (c Cluster) end(ctx context.Context, j *Journal) error {
	if err := c.DropBackup(ctx, j.stored.Name); err != nil {
		return err
	}
	return ignoreNotFound(c.Journals.Delete(ctx, j.stored))
}
