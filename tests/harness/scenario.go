package harness

import (
	"context"
	"maps"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/rand"
)

// Scenario is one test's share of the cluster: a namespace, and whatever else it makes through these
// methods. All of it goes when the test ends. A method that returns no error fails the test instead.
type Scenario struct {
	*Cluster
	Namespace string
	// Ctx, unlike the test's own context, also serves clean-ups.
	Ctx context.Context

	t      testing.TB
	nodes  map[string]*Node // those that the test has dealt with, whose driver logs a failure prints
	report sync.Once
}

var notInName = regexp.MustCompile(`[^a-z0-9]+`)

// Scenario makes a namespace for a test.
func (c *Cluster) Scenario(t testing.TB) *Scenario {
	t.Helper()
	name := notInName.ReplaceAllString(strings.ToLower(t.Name()), "-")
	s := &Scenario{
		Cluster:   c,
		Namespace: name[:min(len(name), 32)] + "-" + rand.String(5),
		Ctx:       context.Background(),
		t:         t,
		nodes:     map[string]*Node{},
	}
	_, err := c.Client.CoreV1().Namespaces().Create(s.Ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{
		Name:   s.Namespace,
		Labels: map[string]string{"pod-security.kubernetes.io/enforce": "privileged"},
	}}, metav1.CreateOptions{})
	s.Must(err)
	s.Cleanup(s.deleteNamespace)
	s.Eventually("the namespace's service account", func() error {
		_, err := c.Client.CoreV1().ServiceAccounts(s.Namespace).Get(s.Ctx, "default", metav1.GetOptions{})
		return err
	})
	return s
}

// Must fails the test on an error.
func (s *Scenario) Must(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatal(err)
	}
}

// NeedLab skips the test on a cluster that E2E_KUBECONFIG names.
func (s *Scenario) NeedLab(because string) {
	s.t.Helper()
	if s.lab == nil {
		s.t.Skip("runs only in the lab, because " + because)
	}
}

// Cleanup is the test's Cleanup, except that a failure is described before the first thing is undone.
func (s *Scenario) Cleanup(undo func()) {
	s.t.Cleanup(func() {
		if s.t.Failed() {
			s.report.Do(func() {
				s.t.Log("\n" + s.describeEvents(s.Namespace) + s.describeDrivers(slices.Collect(maps.Keys(s.nodes))))
			})
		}
		undo()
	})
}

func (s *Scenario) deleteNamespace() {
	s.Must(s.Client.CoreV1().Namespaces().Delete(s.Ctx, s.Namespace, metav1.DeleteOptions{}))
	for _, pv := range s.PVs() {
		if pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimRetain {
			_, err := s.Client.CoreV1().PersistentVolumes().Patch(s.Ctx, pv.Name, types.MergePatchType,
				[]byte(`{"spec": {"persistentVolumeReclaimPolicy": "Delete"}}`), metav1.PatchOptions{})
			s.mustUnlessGone(err)
		}
	}
}

func (s *Scenario) mustUnlessGone(err error) {
	s.t.Helper()
	if !apierrors.IsNotFound(err) {
		s.Must(err)
	}
}
