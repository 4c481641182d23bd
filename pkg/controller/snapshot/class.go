package snapshot

import (
	"context"
	"slices"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// shippedClass is the name of the chart's VolumeSnapshotClass.
const shippedClass = "localpath"

// installerDelay lets a kubectl or Helm that is at work make the class first: each fails if the class appears between
// its look and its create, and the API server holds a create for 2 s while the CRD is new.
const installerDelay = 15 * time.Second

// EnsureClass makes the chart's VolumeSnapshotClass, which an installation from before the CRDs could not.
// It returns once the driver has a class of any name.
func EnsureClass(ctx context.Context, client *kube.Client) {
	client.WaitForSnapshotCRDs(ctx)
	_ = wait.PollUntilContextCancel(ctx, installerDelay, false, func(ctx context.Context) (bool, error) {
		ctx, cancel := context.WithTimeout(ctx, installerDelay)
		defer cancel()
		err := ensureClass(ctx, client)
		if err != nil {
			klog.ErrorS(err, "Will try again", "job", "make the VolumeSnapshotClass")
		}
		return err == nil, nil
	})
}

func ensureClass(ctx context.Context, client *kube.Client) error {
	classes, err := client.SnapshotClasses().List(ctx, metav1.ListOptions{})
	ours := func(class snapshotv1.VolumeSnapshotClass) bool { return class.Driver == volume.DriverName }
	if err != nil || slices.ContainsFunc(classes.Items, ours) {
		return err
	}
	driver, err := client.Drivers().Get(ctx, volume.DriverName)
	if err != nil {
		return err
	}
	class := &snapshotv1.VolumeSnapshotClass{Driver: volume.DriverName, DeletionPolicy: "Delete"}
	class.Name = shippedClass
	// Helm's next upgrade has the class, and fails unless it is marked as part of the release.
	class.Labels = pick(driver.Labels, "app.kubernetes.io/name", "app.kubernetes.io/managed-by")
	class.Annotations = pick(driver.Annotations, "meta.helm.sh/release-name", "meta.helm.sh/release-namespace")
	err = client.SnapshotClasses().Create(ctx, class)
	if err == nil {
		klog.InfoS("Made the VolumeSnapshotClass, as the driver had none", "class", shippedClass)
	}
	return kube.IgnoreExists(err)
}

func pick(from map[string]string, keys ...string) map[string]string {
	picked := map[string]string{}
	for _, key := range keys {
		if value, set := from[key]; set {
			picked[key] = value
		}
	}
	return picked
}
