// Package history gives a node's volumes their backups and scheduled snapshots, and fills new claims from backups.
//
// A run makes a volume.Point of each volume of a group: the claims that pods use together. A track is what this driver
// knows of one volume's runs of one volume.Keeping. The last good run is also in the volume's record, so a schedule
// outlasts a restart and a move. A node on which no claim asks for any of this makes no request and starts no process.
//
// A run takes a slot, and then its group's tracks. Service.mu is never held during I/O.
package history

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/backup"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/restic/storage"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	apiTimeout = 10 * time.Second
	// So many workers of each kind run at a time. Each takes 50 to 150 MB.
	runSlots, readSlots, listSlots = 2, 2, 1
)

// Watches are what the node follows anyway.
type Watches interface {
	// PendingClaim gives nil for a claim that is bound, or not known.
	PendingClaim(volume.Claim) *corev1.PersistentVolumeClaim
	// Class gives nil for one that is not the driver's. known is false until the classes have been listed.
	Class(name string) (_ *storagev1.StorageClass, known bool)
}

// Engine has the node's volumes, and the shared ones that it keeps.
type Engine interface {
	List() []engine.Volume
	Get(volume.ID) (engine.Volume, error)
	Capture(context.Context, []volume.ID, engine.CaptureFunc) error
	NoteRun(volume.ID, volume.Keeping, volume.Run) error
	WithHistory(volume.ID, func(*linux.Dir) error) error
	FillFromBackup(context.Context, engine.Request, *engine.Backup) (engine.Volume, error)
	Replace(context.Context, []engine.Replacement, func()) ([]engine.Volume, error)
}

// Service is one node's. Set Engine and Watches before it is used.
type Service struct {
	Engine  Engine
	Watches Watches
	// ShareHangs reports whether the server of some share does not answer.
	ShareHangs func() bool

	client                    *kube.Client
	node, namespace, hostRoot string
	cluster                   atomic.Pointer[string]

	runs           map[volume.Keeping]slots
	reads, listing slots

	mu     sync.Mutex
	tracks map[trackKey]*track
	chosen map[types.UID]choice // for Pending claims
}

// New makes the Service of a node. namespace has the Secret.
func New(client *kube.Client, node, namespace, hostRoot string) *Service {
	s := &Service{
		client: client, node: node, namespace: namespace, hostRoot: hostRoot, ShareHangs: func() bool { return false },
		tracks: map[trackKey]*track{}, chosen: map[types.UID]choice{},
	}
	s.runs = map[volume.Keeping]slots{volume.Backups: s.newSlots(runSlots), volume.Snapshots: s.newSlots(runSlots)}
	s.reads, s.listing = s.newSlots(readSlots), s.newSlots(listSlots)
	return s
}

// Progress hears how work goes.
type Progress func(nodeapi.Progress)

func (p Progress) relay(from backup.Progress) {
	p(nodeapi.Progress{Stage: string(from.Stage), Bytes: from.Bytes, Total: from.Total})
}

// worker reads the Secret each time, so a change of it needs no restart.
func (s *Service) worker(ctx context.Context, keeping volume.Keeping) (backup.Client, error) {
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	c := backup.Client{Keeping: keeping, HostRoot: s.hostRoot}
	if s.cluster.Load() == nil {
		id, err := s.client.ClusterID(ctx)
		if err != nil {
			return c, fmt.Errorf("cannot read the cluster's identity: %w", err)
		}
		s.cluster.Store(&id)
	}
	switch c.Cluster = *s.cluster.Load(); keeping {
	case volume.Snapshots:
		return c, nil
	case volume.Backups:
	default:
		return c, volume.ErrInvalid.Errorf("%q is neither %s nor %s", keeping, volume.Backups, volume.Snapshots)
	}
	name := s.namespace + "/" + v1alpha1.BackupSecret
	secret, err := s.client.Secrets(s.namespace).Get(ctx, v1alpha1.BackupSecret)
	if apierrors.IsNotFound(err) {
		return c, volume.ErrRefused.Errorf("the Secret %s does not exist: make it, with the keys RESTIC_REPOSITORY "+
			"and RESTIC_PASSWORD", name)
	}
	if err == nil {
		c.Remote, err = storage.ParseSecret(secret.Data)
	}
	if err != nil {
		return c, volume.ErrRefused.Errorf("cannot use the Secret %s: %s", name, err.Error())
	}
	return c, nil
}

// raise names an event for its message, so that a failure which repeats makes no second one.
func (s *Service) raise(ctx context.Context, about corev1.ObjectReference, eventType, reason, message string) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), apiTimeout)
	defer cancel()
	event := kube.NewWarning(about, reason, fmt.Sprintf("%.1000s", message), about.UID, reason, message)
	event.Type, event.Source.Host = eventType, s.node
	if err := s.client.Raise(ctx, event); err != nil {
		klog.ErrorS(err, "Cannot raise an event", "reason", reason, "message", message)
	}
}

func refOf(claim *corev1.PersistentVolumeClaim) corev1.ObjectReference {
	return kube.ClaimRef(claim.Namespace, claim.Name, claim.UID)
}
