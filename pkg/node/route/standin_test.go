package route

import (
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/config"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/node/lookup"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/kubetest"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

// standIns has claim shop/data, and one named "copy" in each of these namespaces which says that it stands for that.
func standIns(t *testing.T, namespaces ...string) lookup.Cluster {
	api := kubetest.NewServer(t, &storagev1.StorageClass{ObjectMeta: metav1.ObjectMeta{Name: "new"}},
		&corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{
			Namespace: "shop", Name: "data", Labels: map[string]string{"tier": "gold"},
		}})
	for _, namespace := range namespaces {
		api.Put(&corev1.PersistentVolumeClaim{
			ObjectMeta: metav1.ObjectMeta{
				Namespace: namespace, Name: "copy", Labels: map[string]string{"tier": "own"},
				Annotations: map[string]string{v1alpha1.StandsForAnnotation: "shop/data"},
			},
			Spec: corev1.PersistentVolumeClaimSpec{StorageClassName: new("new")},
		})
	}
	return lookup.Cluster{Client: api.Client}
}

func TestOnlyAClaimOfTheDriversNamespaceIsNamedForAnother(t *testing.T) {
	cluster := standIns(t, v1alpha1.Namespace, "tenant")
	for namespace, want := range map[string]string{
		v1alpha1.Namespace: "shop/data/gold", "tenant": "tenant/copy/own",
	} {
		class, err := volume.ParseClass(map[string]string{
			"pathPattern":        "{{ .PVC.Namespace }}/{{ .PVC.Name }}/{{ .PVC.Labels.tier }}",
			"storageClassConfig": "shared",
		})
		testenv.Must(t, err)
		class.Claim = volume.Claim{Namespace: namespace, Name: "copy"}
		details, err := cluster.Claim(t.Context(), class.Claim)
		testenv.Must(t, err)
		v := diskless(t)
		v.StandsFor = cluster.StandsFor
		made, err := v.Create(t.Context(), engine.Request{Name: "pv", Class: class, Unclaimed: &details})
		if err != nil || made.Path != want || made.Claim != class.Claim || details.Class != "new" {
			t.Errorf("in %s: got %+v of class %q, %v; want %s", namespace, made.Volume, details.Class, err, want)
		}
	}
}

func TestACopyTakesOverNoDirectory(t *testing.T) {
	disk, share := testenv.TempDir(t), testenv.TempDir(t)
	c, _, err := config.Parse(fmt.Appendf(nil, `{"memoryDisks": [%q, %q], "storageClassConfigs": {
		"local": {"nodePathMap": [{"node": "a", "paths": [%[1]q]}]}, "shared": {"sharedFileSystemPath": %[2]q}}}`,
		disk, share))
	testenv.Must(t, err)
	v := open(t, c)
	v.StandsFor = standIns(t, v1alpha1.Namespace).StandsFor
	for entry, root := range map[string]string{"local": disk, "shared": share} {
		earlier := filepath.Join(root, "shop/data/file")
		testenv.Write(t, earlier, "earlier")
		class, err := volume.ParseClass(map[string]string{
			"pathPattern": "{{ .PVC.Namespace }}/{{ .PVC.Name }}/", "reuseDirectory": "true",
			"storageClassConfig": entry,
		})
		testenv.Must(t, err)
		class.Claim = volume.Claim{Namespace: v1alpha1.Namespace, Name: "copy"}
		_, err = v.Create(t.Context(), engine.Request{Name: entry, Class: class})
		if !errors.Is(err, volume.ErrRefused) || !strings.Contains(err.Error(), "shop/data") {
			t.Errorf("%s: got %v", entry, err)
		}
		testenv.WantFile(t, earlier, "earlier")
	}
}
