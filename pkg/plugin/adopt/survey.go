package adopt

import (
	"context"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/nodeexec"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const controllerPods = "app.kubernetes.io/name=localpath-csi,app.kubernetes.io/component=controller"

// survey is the cluster as a plan sees it.
type survey struct {
	nodes    []corev1.Node
	classes  []storagev1.StorageClass
	pvs      map[string]*corev1.PersistentVolume
	claims   map[volume.Claim]*corev1.PersistentVolumeClaim
	users    map[volume.Claim][]*corev1.Pod // that have not ended
	journals map[string]*pvswap.Replacement // the active ones, by PV
	peer     *peerConfig                    // nil if there is none, and for an undo

	controllerRuns bool
}

func (m *Migration) survey(ctx context.Context) (*survey, error) {
	s := &survey{
		pvs:    map[string]*corev1.PersistentVolume{},
		claims: map[volume.Claim]*corev1.PersistentVolumeClaim{},
		users:  map[volume.Claim][]*corev1.Pod{},
	}
	// Replacements come before PVs, so that a PV which is being replaced shows in at least one of them.
	var err error
	if s.journals, err = m.swaps().Active(ctx); err != nil {
		return nil, err
	}
	core, all := m.Kube.CoreV1(), metav1.ListOptions{}
	reads := new(errgroup.Group)
	read(ctx, reads, core.Nodes().List, all, func(list *corev1.NodeList) { s.nodes = list.Items })
	read(ctx, reads, m.Kube.StorageV1().StorageClasses().List, all, func(list *storagev1.StorageClassList) {
		s.classes = list.Items
	})
	read(ctx, reads, core.PersistentVolumes().List, all, func(list *corev1.PersistentVolumeList) {
		for _, pv := range list.Items {
			s.pvs[pv.Name] = &pv
		}
	})
	read(ctx, reads, core.PersistentVolumeClaims("").List, all, func(list *corev1.PersistentVolumeClaimList) {
		for _, claim := range list.Items {
			s.claims[volume.Claim{Namespace: claim.Namespace, Name: claim.Name}] = &claim
		}
	})
	read(ctx, reads, core.Pods("").List,
		metav1.ListOptions{FieldSelector: "status.phase!=Succeeded,status.phase!=Failed"}, s.noteUsers)
	read(ctx, reads, core.Pods(nodeexec.Namespace).List,
		metav1.ListOptions{LabelSelector: controllerPods, FieldSelector: "status.phase=Running"},
		func(list *corev1.PodList) { s.controllerRuns = len(list.Items) > 0 })
	if !m.Undo {
		reads.Go(func() (err error) {
			s.peer, err = m.findPeerConfig(ctx)
			return err
		})
	}
	return s, reads.Wait()
}

func read[List any](ctx context.Context, reads *errgroup.Group,
	list func(context.Context, metav1.ListOptions) (List, error),
	options metav1.ListOptions, keep func(List),
) {
	reads.Go(func() error {
		found, err := list(ctx, options)
		if err == nil {
			keep(found)
		}
		return err
	})
}

func (s *survey) noteUsers(pods *corev1.PodList) {
	for _, pod := range pods.Items {
		for _, v := range pod.Spec.Volumes {
			claim := volume.Claim{Namespace: pod.Namespace, Name: pod.Name + "-" + v.Name}
			if v.PersistentVolumeClaim != nil {
				claim.Name = v.PersistentVolumeClaim.ClaimName
			} else if v.Ephemeral == nil {
				continue
			}
			s.users[claim] = append(s.users[claim], &pod)
		}
	}
}

// usersOf leaves out the pods of a later claim of the same name.
func (s *survey) usersOf(pv *corev1.PersistentVolume) []*corev1.Pod {
	if claim := s.claims[pvinfo.Claim(pv)]; claim == nil || claim.Spec.VolumeName != pv.Name {
		return nil
	}
	return s.users[pvinfo.Claim(pv)]
}
