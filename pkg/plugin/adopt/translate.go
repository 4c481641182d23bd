package adopt

import (
	"encoding/json"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	archiveParameter = "archiveOnDelete"
	entryParameter   = "storageClassConfig"
	unsafeParameter  = "allowUnsafePathPattern"
)

var (
	safePattern = regexp.MustCompile(`^{{-? *\.PVC\.Namespace *-?}}/{{-? *\.PVC\.Name *-?}}/`)
	// installerKey matches the labels and annotations by which an installer would prune or reset the new class.
	installerKey = regexp.MustCompile(
		`^(objectset\.rio\.cattle\.io/|(meta\.)?helm\.sh/|app\.kubernetes\.io/|addonmanager\.kubernetes\.io/|` +
			`kubernetes\.io/minikube-addons$|kubectl\.kubernetes\.io/last-applied-configuration$)`)
	ownerSettings = []struct{ theirs, variable, ours string }{
		{"userPattern", "VOL_USER", "uid"}, {"groupPattern", "VOL_GROUP", "gid"}, {"permPattern", "VOL_PERM", "mode"},
	}
)

const reuseDifference = "a claim still takes over a directory that its pathPattern lands on, " +
	"but is refused while another PV owns that directory."

// translation makes another provisioner's class into the driver's.
type translation struct {
	old, class  *storagev1.StorageClass
	differences []string
}

// beginTranslation carries over all but the parameters.
func beginTranslation(old *storagev1.StorageClass) (*translation, error) {
	saved, err := json.Marshal(creatable(old))
	if err != nil {
		return nil, err
	}
	class := creatable(old)
	class.Provisioner, class.AllowVolumeExpansion, class.OwnerReferences = volume.DriverName, new(true), nil
	class.Parameters = map[string]string{entryParameter: old.Name}
	for _, marks := range []map[string]string{class.Labels, class.Annotations} {
		maps.DeleteFunc(marks, func(key, _ string) bool { return installerKey.MatchString(key) })
	}
	metav1.SetMetaDataAnnotation(&class.ObjectMeta, originAnnotation, string(saved))
	return &translation{old: old, class: class}, nil
}

// translate is for one of local-path's classes.
func translate(old *storagev1.StorageClass, source *sourceConfig) (*translation, error) {
	t, err := beginTranslation(old)
	if err != nil {
		return nil, err
	}
	t.carryParameters(source.scripts["setup"])
	if source.mayKeepData() {
		t.class.Parameters[archiveParameter] = "true"
	}
	return t, t.check()
}

func (t *translation) check() error {
	if _, err := volume.ParseMountFlags(t.class.MountOptions); err != nil {
		return err
	}
	_, err := volume.ParseClass(t.class.Parameters)
	return err
}

func (t *translation) addDifference(format string, args ...any) {
	t.differences = append(t.differences, "Class "+t.old.Name+": "+fmt.Sprintf(format, args...))
}

func (t *translation) carryParameters(setupScript string) {
	left, ours := maps.Clone(t.old.Parameters), t.class.Parameters
	take := func(name string, orAnnotation bool) string {
		value, found := left[name]
		delete(left, name)
		if orAnnotation {
			delete(t.class.Annotations, name)
			if !found {
				return t.old.Annotations[name]
			}
		}
		return value
	}
	delete(t.class.Annotations, "defaultVolumeType")
	if nodePath := take("nodePath", false); nodePath != "" {
		ours["nodePath"] = nodePath
	}
	unsafe, _ := strconv.ParseBool(take(unsafeParameter, true)) // to local-path, junk is false
	if pattern := take("pathPattern", false); pattern != "" {
		t.carryPattern(pattern, unsafe)
	}
	if key := take("nodeAffinityKey", false); key != "" {
		t.addDifference("new volumes are pinned by %s, and no longer by %s.", volume.TopologyKey, key)
	}
	for _, setting := range ownerSettings {
		switch value := strings.TrimSpace(take(setting.theirs, true)); {
		case value == "":
		case !strings.Contains(setupScript, setting.variable):
			t.addDifference("%s is dropped, as local-path's setup script did not use it. The driver's parameter is %s.",
				setting.theirs, setting.ours)
		case !isValid(setting.ours, value):
			t.addDifference("%s is dropped: the driver's parameter %s takes only a number.", setting.theirs,
				setting.ours)
		default:
			ours[setting.ours] = value
		}
	}
	for _, name := range slices.Sorted(maps.Keys(left)) {
		t.addDifference("parameter %s is dropped, as local-path ignored it.", name)
	}
}

func isValid(parameter, value string) bool {
	_, err := volume.ParseClass(map[string]string{parameter: value})
	return err == nil
}

func (t *translation) carryPattern(pattern string, unsafe bool) {
	ours := t.class.Parameters
	ours["pathPattern"] = pattern
	if !unsafe && !safePattern.MatchString(pattern) {
		unsafe = true
		t.addDifference("its pathPattern does not begin with the claim's namespace and name, "+
			"which only local-path before v0.0.33 allowed. It gets %s.", unsafeParameter)
	}
	if unsafe {
		ours[unsafeParameter] = "true"
	}
	if !strings.Contains(pattern, ".PVName") {
		ours["reuseDirectory"] = "true"
		t.addDifference(reuseDifference)
	}
}

// restored is the class that its old provisioner had, with the default mark that it has now.
func restored(ours *storagev1.StorageClass) (*storagev1.StorageClass, error) {
	class := new(storagev1.StorageClass)
	if err := json.Unmarshal([]byte(ours.Annotations[originAnnotation]), class); err != nil ||
		class.Name != ours.Name || class.Provisioner == "" {
		return nil, fmt.Errorf("its annotation %s is damaged", originAnnotation)
	}
	for _, mark := range defaultAnnotations {
		delete(class.Annotations, mark)
		if value, marked := ours.Annotations[mark]; marked {
			metav1.SetMetaDataAnnotation(&class.ObjectMeta, mark, value)
		}
	}
	return class, nil
}

var defaultAnnotations = []string{
	"storageclass.kubernetes.io/is-default-class", "storageclass.beta.kubernetes.io/is-default-class",
}

func isDefault(class *storagev1.StorageClass) bool {
	return slices.ContainsFunc(defaultAnnotations, func(mark string) bool { return class.Annotations[mark] == "true" })
}

// creatable is a copy without what the API server fills in.
func creatable(class *storagev1.StorageClass) *storagev1.StorageClass {
	c := class.DeepCopy()
	c.ObjectMeta = metav1.ObjectMeta{
		Name: c.Name, Labels: c.Labels, Annotations: c.Annotations, OwnerReferences: c.OwnerReferences,
	}
	return c
}
