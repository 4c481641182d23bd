package upgrade

import (
	"encoding/json"
	"errors"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
)

// How v0.1.0 stored a move and a replacement: as JSON under these keys of a ConfigMap, with a "version" of 1.
const (
	moveKey        = "move.json"
	replacementKey = "journal.json"
)

type storedMove struct {
	From, To       string
	Volumes        []v1alpha1.MoveVolume
	BytesPerSecond int64
	Force          bool

	Phase, Undone           string
	Reason                  string
	Pods                    []types.UID
	Since, Stopped, Resumed time.Time
	Bytes, Total            int64
}

type storedReplacement struct {
	Operation v1alpha1.Operation
	Owner     string
	Phase     string
	Old, New  *corev1.PersistentVolume
}

func readMove(configMap *corev1.ConfigMap) (*v1alpha1.VolumeMove, error) {
	var old storedMove
	if err := json.Unmarshal([]byte(configMap.Data[moveKey]), &old); err != nil {
		return nil, err
	}
	if old.From == "" || old.To == "" || old.Phase == "" || len(old.Volumes) == 0 {
		return nil, errors.New("it does not describe a move")
	}
	return &v1alpha1.VolumeMove{
		ObjectMeta: importedFrom(configMap, configMap.Name),
		Spec: v1alpha1.VolumeMoveSpec{
			Plan: &v1alpha1.MovePlan{From: old.From, Volumes: old.Volumes}, To: old.To,
			BytesPerSecond: old.BytesPerSecond, Force: old.Force, TTLSecondsAfterFinished: new(int32(3600)),
		},
		Status: v1alpha1.VolumeMoveStatus{
			Phase: v1alpha1.MovePhase(capitalize(old.Phase)), UndoneIn: v1alpha1.MovePhase(capitalize(old.Undone)),
			From: old.From, Volumes: old.Volumes, Reason: old.Reason, Pods: old.Pods,
			Since: metav1.NewMicroTime(old.Since), Evicted: metav1.NewMicroTime(old.Stopped),
			Resumed: metav1.NewMicroTime(old.Resumed), CopiedBytes: old.Bytes, TotalBytes: old.Total,
		},
	}, nil
}

func readReplacement(configMap *corev1.ConfigMap) (*v1alpha1.VolumeReplacement, error) {
	var old storedReplacement
	if err := json.Unmarshal([]byte(configMap.Data[replacementKey]), &old); err != nil {
		return nil, err
	}
	if old.Old == nil || old.New == nil || old.Phase == "" {
		return nil, errors.New("it does not describe the replacement of a PV")
	}
	return &v1alpha1.VolumeReplacement{
		ObjectMeta: importedFrom(configMap, old.Old.Name),
		Spec: v1alpha1.VolumeReplacementSpec{
			Operation: old.Operation, Move: old.Owner, Old: old.Old, New: old.New,
		},
		Status: v1alpha1.VolumeReplacementStatus{Phase: v1alpha1.ReplacementPhase(capitalize(old.Phase))},
	}, nil
}

func importedFrom(configMap *corev1.ConfigMap, name string) metav1.ObjectMeta {
	return metav1.ObjectMeta{
		Name: name, Annotations: map[string]string{v1alpha1.ImportedAnnotation: string(configMap.UID)},
	}
}

func capitalize(word string) string {
	first := min(len(word), 1)
	return strings.ToUpper(word[:first]) + word[first:]
}
