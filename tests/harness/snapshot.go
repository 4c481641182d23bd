package harness

import (
	"fmt"
	"path/filepath"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/rand"
)

// ShippedSnapshotClass is the VolumeSnapshotClass of deploy/install-snapshots.yaml.
const ShippedSnapshotClass = "localpath"

const (
	snapshotsManifestFile = "deploy/install-snapshots.yaml"
	snapshotGroup         = "snapshot.storage.k8s.io"
	snapshotterModule     = "github.com/kubernetes-csi/external-snapshotter"
)

// The stock image with its default flags. With one replica it needs no leader election.
const snapshotController = `
apiVersion: apps/v1
kind: Deployment
metadata: {name: snapshot-controller, namespace: kube-system}
spec:
  selector: {matchLabels: {name: snapshot-controller}}
  template:
    metadata: {labels: {name: snapshot-controller}}
    spec:
      serviceAccountName: snapshot-controller
      containers:
        - {name: main, image: "registry.k8s.io/sig-storage/snapshot-controller:v8.7.1"}
`

var snapshotKinds = []string{"volumesnapshots", "volumesnapshotcontents", "volumesnapshotclasses"}

// UseSnapshots has InstallDriver turn snapshots on. The lab gets the CRDs and the stock snapshot-controller.
// On another cluster that lacks the CRDs they stay off, and tests that take one skip.
func (c *Cluster) UseSnapshots() error {
	if c.lab != nil {
		if err := c.InstallSnapshotController(); err != nil {
			return err
		}
	}
	found, err := c.Kubectl("get", "crd", "volumesnapshots."+snapshotGroup, "--ignore-not-found")
	c.snapshots = found != ""
	return err
}

// InstallSnapshotController gives the lab the CRDs and the controller, from external-snapshotter's Go modules.
func (c *Cluster) InstallSnapshotController() error {
	client, err := c.moduleDir("sidecars", snapshotterModule+"/client/v8")
	if err != nil {
		return err
	}
	source, err := c.moduleDir("sidecars", snapshotterModule+"/v8")
	if err != nil {
		return err
	}
	apply := []string{
		"apply", "--filename", filepath.Join(source,
			"deploy/kubernetes/snapshot-controller/rbac-snapshot-controller.yaml"),
	}
	for _, kind := range snapshotKinds {
		apply = append(apply, "--filename", filepath.Join(client, "config/crd", snapshotGroup+"_"+kind+".yaml"))
	}
	if _, err := c.Kubectl(apply...); err != nil {
		return err
	}
	err = poll("the snapshot CRDs", func() error {
		_, err := c.Kubectl("get", strings.Join(snapshotKinds, ","))
		return err
	})
	if err != nil {
		return err
	}
	return c.Apply(snapshotController)
}

// RemoveSnapshotController undoes InstallSnapshotController, once the snapshots of earlier tests have gone.
func (s *Scenario) RemoveSnapshotController() {
	s.t.Helper()
	s.NeedLab("it removes the snapshot CRDs")
	for _, kind := range snapshotKinds {
		_, err := s.Kubectl("delete", "crd", kind+"."+snapshotGroup)
		s.Must(err)
	}
	_, err := s.kubectl(snapshotController, "delete", "--filename=-")
	s.Must(err)
}

// CreateSnapshotClass makes a VolumeSnapshotClass with a maxPause and a deletionPolicy, and returns its name.
func (s *Scenario) CreateSnapshotClass(maxPause, deletionPolicy string) string {
	s.t.Helper()
	s.NeedSnapshots()
	name := s.Namespace + "-" + rand.String(3)
	s.Must(s.Apply(fmt.Sprintf(`{apiVersion: %s/v1, kind: VolumeSnapshotClass, metadata: {name: %q},
		driver: %s, deletionPolicy: %s, parameters: {maxPause: %q}}`, snapshotGroup, name, DriverName,
		deletionPolicy, maxPause)))
	s.Cleanup(func() {
		_, err := s.Kubectl("delete", "volumesnapshotclass", name)
		s.Must(err)
	})
	return name
}

// CreateSnapshot asks for a snapshot of a claim, of a class such as ShippedSnapshotClass.
func (s *Scenario) CreateSnapshot(name, claim, class string) {
	s.t.Helper()
	s.NeedSnapshots()
	s.Must(s.Apply(fmt.Sprintf(`{apiVersion: %s/v1, kind: VolumeSnapshot, metadata: {name: %q, namespace: %q},
		spec: {volumeSnapshotClassName: %q, source: {persistentVolumeClaimName: %q}}}`, snapshotGroup,
		name, s.Namespace, class, claim)))
}

// TakeSnapshot makes a snapshot of the shipped class, and waits until it is ready.
func (s *Scenario) TakeSnapshot(name, claim string) {
	s.t.Helper()
	s.CreateSnapshot(name, claim, ShippedSnapshotClass)
	s.WaitSnapshot(name)
}

// SnapshotReady is false too while snapshot-controller has yet to write a status.
func (s *Scenario) SnapshotReady(name string) bool {
	s.t.Helper()
	return s.SnapshotStatus(name, "readyToUse") == "true"
}

// SnapshotStatus reads one field of a snapshot's status, such as "readyToUse" or "error.message".
func (s *Scenario) SnapshotStatus(name, field string) string {
	s.t.Helper()
	out, err := s.Kubectl("--namespace", s.Namespace, "get", "volumesnapshot", name,
		"--output=jsonpath={.status."+field+"}")
	s.Must(err)
	return out
}

// WaitSnapshot waits until a snapshot is ready.
func (s *Scenario) WaitSnapshot(name string) {
	s.t.Helper()
	if _, err := s.Kubectl("--namespace", s.Namespace, "wait", "volumesnapshot", name,
		"--for=jsonpath={.status.readyToUse}=true", "--timeout="+patience.String()); err != nil {
		s.t.Fatalf("snapshot %s is not ready: %v: %s", name, err, s.SnapshotStatus(name, "error.message"))
	}
}

// DeleteSnapshot deletes a snapshot and waits until it is gone.
func (s *Scenario) DeleteSnapshot(name string) {
	s.t.Helper()
	_, err := s.Kubectl("--namespace", s.Namespace, "delete", "volumesnapshot", name)
	s.Must(err)
}

// FromSnapshot makes a claim a restore of a snapshot.
func FromSnapshot(snapshot string) ClaimOption {
	return func(claim *corev1.PersistentVolumeClaim) {
		claim.Spec.DataSource = &corev1.TypedLocalObjectReference{
			APIGroup: new(snapshotGroup), Kind: "VolumeSnapshot", Name: snapshot,
		}
	}
}

// CloneOf makes a claim a clone of another.
func CloneOf(source string) ClaimOption {
	return func(claim *corev1.PersistentVolumeClaim) {
		claim.Spec.DataSource = &corev1.TypedLocalObjectReference{Kind: "PersistentVolumeClaim", Name: source}
	}
}

// NeedSnapshots skips the test on a cluster that cannot take any.
func (s *Scenario) NeedSnapshots() {
	s.t.Helper()
	if !s.snapshots {
		s.t.Skip("needs a cluster with the snapshot CRDs and a snapshot-controller")
	}
}

// dropContents removes the VolumeSnapshotContents that would wait for a removed node for ever.
func (s *Scenario) dropContents(topologyValue string) {
	if !s.snapshots {
		return
	}
	names, err := s.Kubectl("delete", "volumesnapshotcontents", "--selector", TopologyKey+"="+topologyValue,
		"--wait=false", "--output=name")
	s.Must(err)
	for name := range strings.FieldsSeq(names) {
		// it may have gone
		_, _ = s.Kubectl("patch", name, "--type=merge", `--patch={"metadata": {"finalizers": null}}`)
	}
}
