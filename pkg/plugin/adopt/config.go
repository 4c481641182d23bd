package adopt

import (
	"context"
	"encoding/json"
	"fmt"
	"reflect"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/config"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	ourConfigName = inventory.ConfigMapName
	ourConfig     = v1alpha1.Namespace + "/" + ourConfigName
	nodeDaemonSet = inventory.NodeDaemonSet
	defaultDisk   = "/var/lib/localpath"
)

// driverConfig is the driver's ConfigMap. Each adopted class gets an entry of its own in it, so that
// nothing changes for any other class.
type driverConfig struct {
	stored *corev1.ConfigMap // with no UID if it is yet to be made
	file   configFile
	added  []string
}

func (m *Migration) loadConfig(ctx context.Context) (*driverConfig, error) {
	stored, err := m.configMaps().Get(ctx, ourConfigName, metav1.GetOptions{})
	if err != nil {
		return nil, err
	}
	return readConfig(stored)
}

func readConfig(stored *corev1.ConfigMap) (*driverConfig, error) {
	c := &driverConfig{stored: stored, added: strings.Fields(stored.Annotations[v1alpha1.AdoptedClassesAnnotation])}
	text := []byte(stored.Data[configKey])
	_, _, err := config.Parse(text)
	if err == nil {
		err = json.Unmarshal(text, &c.file)
	}
	if err != nil {
		return nil, fmt.Errorf("mend %s of ConfigMap %s first: %w", configKey, ourConfig, err)
	}
	return c, nil
}

// firstConfig gives the disks that the nodes have with no ConfigMap, since a ConfigMap replaces those.
func (m *Migration) firstConfig(ctx context.Context) (*driverConfig, error) {
	set, err := m.Kube.AppsV1().DaemonSets(v1alpha1.Namespace).Get(ctx, nodeDaemonSet, metav1.GetOptions{})
	if err != nil {
		return nil, fmt.Errorf("install the driver first: %w", err)
	}
	var file configFile
	if given := inventory.FlagValues(set.Spec.Template.Spec, "--config-json"); given != nil {
		if err := json.Unmarshal([]byte(given[len(given)-1]), &file); err != nil {
			return nil, fmt.Errorf("mend --config-json of DaemonSet %s first: %w", nodeDaemonSet, err)
		}
	} else {
		disks := inventory.FlagValues(set.Spec.Template.Spec, "--data-dir")
		if disks == nil {
			disks = []string{defaultDisk}
		}
		file.NodePathMap = []nodePaths{{"DEFAULT_PATH_FOR_NON_LISTED_NODES", disks}}
	}
	text, err := json.Marshal(file)
	if err != nil {
		return nil, err
	}
	return readConfig(&corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{
			Name: ourConfigName, Annotations: map[string]string{v1alpha1.MadeFromAnnotation: string(text)},
		},
		Data: map[string]string{configKey: string(text)},
	})
}

// add never replaces an entry.
func (c *driverConfig) add(class string, entry configEntry) (changed bool, err error) {
	if present, listed := c.file.StorageClassConfigs[class]; listed {
		if !reflect.DeepEqual(present, entry) {
			return false, fmt.Errorf("%s has other paths for it than its provisioner has: "+
				"remove that entry of storageClassConfigs, or make the two equal", ourConfig)
		}
		return false, nil
	}
	if c.file.StorageClassConfigs == nil {
		c.file.StorageClassConfigs = map[string]configEntry{}
	}
	c.file.StorageClassConfigs[class] = entry
	if _, err := c.encode(); err != nil { // such as for a share that overlaps another path
		delete(c.file.StorageClassConfigs, class)
		return false, err
	}
	if !slices.Contains(c.added, class) {
		c.added = append(c.added, class)
	}
	return true, nil
}

func (c *driverConfig) encode() (*corev1.ConfigMap, error) {
	text, err := json.MarshalIndent(c.file, "", "  ")
	if err != nil {
		return nil, err
	}
	if _, _, err := config.Parse(text); err != nil {
		return nil, fmt.Errorf("the new %s would not load: %w", ourConfig, err)
	}
	stored := c.stored.DeepCopy()
	stored.Data[configKey] = string(text) + "\n"
	metav1.SetMetaDataAnnotation(&stored.ObjectMeta, v1alpha1.AdoptedClassesAnnotation, strings.Join(c.added, " "))
	if len(c.added) == 0 {
		delete(stored.Annotations, v1alpha1.AdoptedClassesAnnotation)
	}
	return stored, nil
}

// writeConfig fails if the ConfigMap has changed since the plan.
func (m *Migration) writeConfig(ctx context.Context, stored *corev1.ConfigMap) (err error) {
	switch {
	case stored == nil:
	case stored.UID == "":
		_, err = m.configMaps().Create(ctx, stored, metav1.CreateOptions{})
	default:
		_, err = m.configMaps().Update(ctx, stored, metav1.UpdateOptions{})
	}
	if err != nil {
		return fmt.Errorf("write %s: %w", ourConfig, err)
	}
	return nil
}

// withdrawConfig removes the entries that adoption added and no class of ours still uses. A disk's volumes are
// served without its entry, and a share's are not.
func (m *Migration) withdrawConfig(ctx context.Context) error {
	c, err := m.loadConfig(ctx)
	if err != nil || len(c.added) == 0 {
		return kube.IgnoreNotFound(err)
	}
	classes, err := m.Kube.StorageV1().StorageClasses().List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	pvs, err := m.Kube.CoreV1().PersistentVolumes().List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	c.added = slices.DeleteFunc(c.added, func(entry string) bool {
		used := usesShare(pvs.Items, c.file.StorageClassConfigs[entry])
		used = used || slices.ContainsFunc(classes.Items, func(class storagev1.StorageClass) bool {
			ours := class.Provisioner == volume.DriverName
			return ours && (entry == class.Name || entry == class.Parameters[entryParameter])
		})
		if !used {
			delete(c.file.StorageClassConfigs, entry)
		}
		return !used
	})
	left, err := json.Marshal(c.file)
	if err == nil && string(left) == c.stored.Annotations[v1alpha1.MadeFromAnnotation] && len(c.stored.Data) == 1 {
		return m.configMaps().Delete(ctx, ourConfigName, ifUnchanged(c.stored))
	}
	stored, err := c.encode()
	if err != nil {
		return err
	}
	return m.writeConfig(ctx, stored)
}

func (m *Migration) configMaps() typedcorev1.ConfigMapInterface {
	return m.Kube.CoreV1().ConfigMaps(v1alpha1.Namespace)
}
