package adopt

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	savedClassKey = "class.json"
	classTimeout  = 30 * time.Second

	k3sNotice = "k3s puts its own class %s back whenever a server starts. After this command, " +
		"and before any restart, give every server " +
		"`--disable local-storage` (or `disable: [local-storage]` in /etc/rancher/k3s/config.yaml). " +
		"That also removes local-path-provisioner and its ConfigMap, so adopt every volume first."
)

func (m *Migration) planClasses(ctx context.Context, s *clusterState, plan *Plan) error {
	saved, err := m.savedClasses(ctx)
	if err != nil {
		return err
	}
	// Each class is planned from what it is or, if it is missing, from what an interrupted run was to make it.
	current := map[string]*storagev1.StorageClass{}
	for _, class := range s.Classes {
		current[class.Name] = &class
	}
	classes := slices.Concat(s.Classes, slices.DeleteFunc(slices.Clone(saved), func(c storagev1.StorageClass) bool {
		return current[c.Name] != nil
	}))
	slices.SortFunc(classes, func(a, b storagev1.StorageClass) int { return strings.Compare(a.Name, b.Name) })
	var theirs []*Class
	for _, found := range classes {
		isAdopted := found.Provisioner == volume.DriverName && found.Annotations[originAnnotation] != ""
		class := &Class{
			Name: found.Name, Default: isDefault(&found), Outcome: Outcome{Status: Planned}, old: current[found.Name],
			wanted: &found,
		}
		switch {
		case isAdopted && m.Undo:
			if class.wanted, err = restored(&found); err != nil {
				class.refuse(err)
			}
		case m.isSource(found.Provisioner) && !m.Undo:
			theirs = append(theirs, class)
		case slices.ContainsFunc(saved, func(c storagev1.StorageClass) bool { return c.Name == found.Name }):
			class.Reason = "begun by an earlier run"
		case isAdopted || m.isSource(found.Provisioner):
			class.Status = Unchanged
		default:
			continue
		}
		if class.Status == Planned && len(found.Finalizers) > 0 {
			class.refuse(fmt.Errorf("it has finalizer %s, which would keep it from being replaced: "+
				"have its owner remove it", found.Finalizers[0]))
		}
		plan.Classes = append(plan.Classes, class)
	}
	if m.Undo {
		err = m.planWithdrawal(ctx, plan)
	} else {
		err = m.planTranslations(ctx, s, slices.DeleteFunc(theirs, func(c *Class) bool { return c.Status != Planned }),
			plan)
	}
	for _, class := range plan.Classes {
		if class.Status != Refused {
			class.Provisioner, class.Parameters = class.wanted.Provisioner, class.wanted.Parameters
		}
	}
	return err
}

func (m *Migration) planWithdrawal(ctx context.Context, plan *Plan) error {
	if slices.ContainsFunc(plan.Classes, func(c *Class) bool { return c.Status == Planned }) {
		plan.addDifference("New claims of these classes stay Pending unless their old provisioner is running.")
	}
	c, err := m.loadConfig(ctx)
	if err == nil && len(c.added) > 0 {
		plan.Config = fmt.Sprintf("Remove the entries for %s from %s, but for shares that still have volumes. "+
			"Volumes on their paths are still served.", strings.Join(c.added, ", "), ourConfig)
	}
	return kube.IgnoreNotFound(err)
}

func (m *Migration) planTranslations(ctx context.Context, s *clusterState, classes []*Class, plan *Plan) error {
	if len(classes) == 0 {
		return nil
	}
	isLocalPaths := func(c *Class) bool { return !s.servesNFS(c.wanted.Provisioner) }
	if s.source == nil && slices.ContainsFunc(classes, isLocalPaths) {
		return errors.New("no ConfigMap is named " + sourceConfigName +
			": pass local-path's with --config NAMESPACE/NAME")
	}
	if err := m.readDriverConfig(ctx, s); err != nil {
		return err
	}
	var added []string
	for _, class := range classes {
		entry, t, err := m.planClass(ctx, s, class)
		var changed bool
		if err == nil {
			changed, err = s.config.add(class.Name, entry)
		}
		if err != nil {
			class.refuse(err)
			continue
		}
		if changed {
			added = append(added, fmt.Sprintf("%s (%s)", class.Name, strings.Join(entry.paths(), ", ")))
		}
		class.wanted = t.class
		plan.Notices = append(plan.Notices, installerNotices(t.old, s.source)...)
		plan.Differences = append(plan.Differences, t.differences...)
		if class.share == "" {
			plan.addDifference("New volumes honour fsGroup, can grow, " +
				"and go to the path with most room if a node has several.")
		}
		if !s.servesNFS(t.old.Provisioner) {
			s.source.noteScripts(plan)
		}
	}
	if added != nil {
		plan.Config = fmt.Sprintf("Copy the paths of %s to %s. Other classes keep theirs.", strings.Join(added, ", "),
			ourConfig)
	}
	return nil
}

// planClass gives the entry and the translation of a class of either provisioner's.
func (m *Migration) planClass(
	ctx context.Context, s *clusterState, class *Class,
) (entry configEntry, t *translation, err error) {
	if s.servesNFS(class.wanted.Provisioner) {
		return m.planNFSClass(ctx, s, class)
	}
	if entry, err = s.source.entry(class.Name); err != nil {
		return entry, nil, err
	}
	if t, err = translate(class.wanted, s.source); err != nil {
		return entry, nil, err
	}
	if class.share = entry.SharedFileSystemPath; class.share != "" {
		delete(t.class.Parameters, "nodePath") // local-path ignores it on a share
	}
	return entry, t, m.checkFit(ctx, s, class.Name)
}

func (e configEntry) paths() (paths []string) {
	if e.SharedFileSystemPath != "" {
		return []string{e.SharedFileSystemPath}
	}
	for _, node := range e.NodePathMap {
		paths = append(paths, node.Paths...)
	}
	slices.Sort(paths)
	return slices.Compact(paths)
}

func installerNotices(class *storagev1.StorageClass, source *sourceConfig) []string {
	switch {
	case class.Annotations["objectset.rio.cattle.io/owner-name"] == "local-storage" ||
		class.Name == "local-path" && source != nil && source.name == metav1.NamespaceSystem+"/"+sourceConfigName:
		return []string{fmt.Sprintf(k3sNotice, class.Name)}
	case class.Annotations["meta.helm.sh/release-name"] != "":
		return []string{fmt.Sprintf("Class %s belongs to Helm release %s. "+
			"Uninstalling that release would delete the new class of that name too: "+
			"save it with `kubectl get storageclass %[1]s -o yaml` first, and apply that afterwards.", class.Name,
			class.Annotations["meta.helm.sh/release-name"])}
	case class.Labels["addonmanager.kubernetes.io/mode"] != "":
		return []string{fmt.Sprintf("Class %s belongs to an add-on, which may put it back: once all is adopted, "+
			"disable the add-on and check the class.", class.Name)}
	}
	return nil
}

func (m *Migration) savedClasses(ctx context.Context) ([]storagev1.StorageClass, error) {
	list, err := m.configMaps().List(ctx, metav1.ListOptions{LabelSelector: v1alpha1.SavedClassLabel})
	if err != nil {
		return nil, err
	}
	classes := make([]storagev1.StorageClass, len(list.Items))
	for i, stored := range list.Items {
		if err := json.Unmarshal([]byte(stored.Data[savedClassKey]), &classes[i]); err != nil {
			return nil, fmt.Errorf("ConfigMap %s/%s should hold a class: mend or delete it: %w", stored.Namespace,
				stored.Name, err)
		}
	}
	return classes, nil
}

// replaceClass deletes a class and makes it again, since its provisioner cannot be edited. It does so only once the new
// one is saved in a ConfigMap, and known to be acceptable.
func (m *Migration) replaceClass(ctx context.Context, class *Class) error {
	// Ctrl-C must not fall between the delete and the create.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), classTimeout)
	defer cancel()
	classes, wanted := m.Kube.StorageV1().StorageClasses(), creatable(class.wanted)
	savedName := objectName("class-", class.Name)
	replaces := class.old != nil && class.old.Provisioner != wanted.Provisioner
	if replaces {
		_, err := classes.Create(ctx, wanted, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		if kube.IgnoreExists(err) != nil {
			return err
		}
		if err := m.saveClass(ctx, savedName, wanted); err != nil {
			return err
		}
		if err := classes.Delete(ctx, class.Name, ifUnchanged(class.old)); err != nil {
			return err
		}
	}
	if replaces || class.old == nil {
		if _, err := classes.Create(ctx, wanted, metav1.CreateOptions{}); err != nil {
			return fmt.Errorf("run the command again to make the class, which ConfigMap %s holds: %w", savedName, err)
		}
	}
	return m.configMaps().Delete(ctx, savedName, metav1.DeleteOptions{})
}

func (m *Migration) saveClass(ctx context.Context, name string, class *storagev1.StorageClass) error {
	text, err := json.Marshal(class)
	if err != nil {
		return err
	}
	saved := &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{v1alpha1.SavedClassLabel: ""}},
		Data:       map[string]string{savedClassKey: string(text)},
	}
	if _, err = m.configMaps().Create(ctx, saved, metav1.CreateOptions{}); apierrors.IsAlreadyExists(err) {
		_, err = m.configMaps().Update(ctx, saved, metav1.UpdateOptions{})
	}
	return err
}

// objectName puts a prefix before another object's name, and shortens the result with a hash if it is too long.
func objectName(prefix, object string) string {
	name := prefix + object
	if len(name) <= validation.DNS1123SubdomainMaxLength {
		return name
	}
	return fmt.Sprintf("%s-%.16x", strings.TrimRight(name[:200], ".-"), sha256.Sum256([]byte(object)))
}

func ifUnchanged(object metav1.Object) metav1.DeleteOptions {
	same := metav1.Preconditions{UID: new(object.GetUID()), ResourceVersion: new(object.GetResourceVersion())}
	return metav1.DeleteOptions{Preconditions: &same}
}
