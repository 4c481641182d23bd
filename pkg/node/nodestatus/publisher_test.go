package nodestatus

import (
	"fmt"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/kubetest"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func run(t *testing.T, api *kubetest.Server) *Publisher {
	p := New(api.Client, "a", v1alpha1.LocalPathNodeStatus{Pod: "new"})
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	running.Go(func() { p.Run(t.Context()) })
	return p
}

func await(
	t *testing.T, api *kubetest.Server, holds func(v1alpha1.LocalPathNodeStatus) bool,
) (found *v1alpha1.LocalPathNode) {
	t.Helper()
	testenv.Eventually(t, func() (err error) {
		if found, err = api.Client.LocalPathNodes().Get(t.Context(), "a"); err == nil && !holds(found.Status) {
			err = fmt.Errorf("the status is %+v", found.Status)
		}
		return err
	})
	return found
}

func ofTheNewPod(status v1alpha1.LocalPathNodeStatus) bool { return status.Pod == "new" }

func TestAStatusIsPublishedOnceItsNodeExistsAndAgainAfterADeletion(t *testing.T) {
	api := kubetest.NewServer(t)
	run(t, api)
	api.Put(&corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "a", UID: "node-uid"}})
	first := await(t, api, ofTheNewPod)
	if owners := first.OwnerReferences; len(owners) != 1 || owners[0].UID != "node-uid" {
		t.Errorf("its owners are %v", owners)
	}
	testenv.Must(t, api.Client.LocalPathNodes().Delete(t.Context(), first))
	await(t, api, ofTheNewPod)
}

func TestARestartKeepsWhatTheLastDriverSaidOfItsData(t *testing.T) {
	kept := &v1alpha1.KeptData{Claims: map[volume.DiskID][]string{"disk": {"digest"}}}
	api := kubetest.NewServer(t, &v1alpha1.LocalPathNode{
		ObjectMeta: metav1.ObjectMeta{Name: "a"},
		Status: v1alpha1.LocalPathNodeStatus{
			Pod: "old", KeptData: kept, Moves: map[string]v1alpha1.MoveReport{"m": {}},
		},
	})
	p := run(t, api)
	if status := await(t, api, ofTheNewPod).Status; !equality.Semantic.DeepEqual(status.KeptData, kept) ||
		status.Moves != nil {
		t.Errorf("the status is %+v", status)
	}
	p.Update(func(status *v1alpha1.LocalPathNodeStatus) { status.KeptData = &v1alpha1.KeptData{} })
	await(t, api, func(status v1alpha1.LocalPathNodeStatus) bool { return len(status.KeptData.Claims) == 0 })
}

func TestAStatusThatHasNotChangedIsNotWritten(t *testing.T) {
	api := kubetest.NewServer(t, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "a"}})
	p := New(api.Client, "a", v1alpha1.LocalPathNodeStatus{Pod: "new"})
	testenv.Must(t, p.publish(t.Context()))
	before := await(t, api, ofTheNewPod).ResourceVersion
	p.Update(func(status *v1alpha1.LocalPathNodeStatus) { status.Pod = "new" })
	testenv.Must(t, p.publish(t.Context()))
	if after := await(t, api, ofTheNewPod).ResourceVersion; after != before {
		t.Errorf("its version went from %s to %s", before, after)
	}
}
