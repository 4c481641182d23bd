// Package configmap follows the ConfigMap that says what disks each node has. It keeps the last good version in the
// state folder, for a restart during a bad edit or while the API server is away.
package configmap

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/config"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
)

const (
	configKey    = "config.json"
	lastGoodFile = "last-config.json" // empty if there was no ConfigMap
	readTimeout  = 5 * time.Second
)

// Source gives one node its configuration.
type Source struct {
	Client          *kube.Client
	Namespace, Name string
	Node, StateDir  string
	// Fallback is in force while there is no such ConfigMap, unless that went with its namespace.
	Fallback *config.Config

	mu       sync.Mutex
	reloader config.Reloader
	current  *config.Config
	apply    func(*config.Config)
	problem  string
	// seen is set once this process has seen the ConfigMap, which was then in the present namespace.
	seen, originSaved bool
}

// Load gives the configuration to start with.
func (s *Source) Load(ctx context.Context) *config.Config {
	s.reloader = config.Reloader{
		Source: fmt.Sprintf("%s in ConfigMap %s/%s", configKey, s.Namespace, s.Name),
		Apply:  s.accept, Report: func(problem string) { s.problem = problem },
	}
	if saved, err := config.ReadFile(filepath.Join(s.StateDir, lastGoodFile)); err == nil && len(saved) == 0 {
		s.current = s.Fallback
	} else if err == nil {
		s.current, _, _ = config.Parse(saved)
	}
	if err := s.read(ctx); err != nil {
		klog.ErrorS(err, "Cannot read the configuration yet", "source", s.reloader.Source)
	}
	if s.current == nil {
		return &config.Config{} // no disk is better than the wrong one
	}
	return s.current
}

// Follow calls apply with each later configuration, until ctx ends.
func (s *Source) Follow(ctx context.Context, apply func(*config.Config)) {
	s.apply = apply
	// A watch says nothing of an object that does not exist, so that has to be read once.
	_ = wait.PollUntilContextCancel(ctx, time.Second, true, func(ctx context.Context) (bool, error) {
		return s.read(ctx) == nil, nil
	})
	s.Client.ConfigMaps(s.Namespace).Run(ctx, kube.Reconciler[*corev1.ConfigMap]{
		Job: "load the configuration", Fields: "metadata.name=" + s.Name,
		Reconcile: s.applyVersion, Gone: func() error { return s.handleMissing(ctx) },
	})
}

func (s *Source) read(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	found, err := s.Client.ConfigMaps(s.Namespace).Get(ctx, s.Name)
	if apierrors.IsNotFound(err) {
		return s.handleMissing(ctx)
	}
	if err == nil {
		_ = s.applyVersion(ctx, found) // the watch raises the event if this could not
	}
	return err
}

func (s *Source) applyVersion(ctx context.Context, found *corev1.ConfigMap) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if text, has := found.Data[configKey]; has {
		_ = s.reloader.Load([]byte(text)) // it reports
	} else if binary, has := found.BinaryData[configKey]; has { // where kubectl puts a file that is not UTF-8
		_ = s.reloader.Load(binary)
	} else {
		s.reloader.Reset()
		s.problem = s.reloader.Source + " is missing: add that key, or delete the ConfigMap"
	}
	s.seen = true
	return errors.Join(s.reportProblem(ctx, found), s.saveOrigin(ctx))
}

func (s *Source) reportProblem(ctx context.Context, found *corev1.ConfigMap) error {
	if s.problem == "" {
		return nil
	}
	about := corev1.ObjectReference{
		APIVersion: "v1", Kind: "ConfigMap", Namespace: found.Namespace, Name: found.Name, UID: found.UID,
	}
	// Every node gives the event the same name, so one edit raises one.
	warning := kube.NewWarning(about, "InvalidConfig", s.problem, found.UID, found.ResourceVersion, s.problem)
	err := s.Client.Raise(ctx, warning)
	if err == nil {
		s.problem = ""
	}
	return err
}

func (s *Source) handleMissing(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	s.mu.Lock()
	defer s.mu.Unlock()
	if kept, err := s.outlivesConfigMap(ctx); err != nil || kept {
		return err
	}
	s.reloader.Reset()
	s.problem = ""
	s.use(s.Fallback)
	if s.save(lastGoodFile, nil) == nil {
		return nil
	}
	return linux.IgnoreMissing(os.Remove(filepath.Join(s.StateDir, lastGoodFile)))
}

// accept puts a good version in force even if it cannot be saved: a full disk may be the reason for the edit.
func (s *Source) accept(c *config.Config, text []byte) {
	s.problem = ""
	s.use(c)
	_ = s.save(lastGoodFile, text) // it logs
}

func (s *Source) save(name string, text []byte) error {
	err := os.MkdirAll(s.StateDir, 0o700)
	dir, openErr := linux.OpenDir(s.StateDir, nil)
	if err = errors.Join(err, openErr); err == nil {
		defer dir.Close()
		err = dir.ReplaceFile(name, text)
	}
	if err != nil {
		klog.ErrorS(err, "Cannot save the configuration")
	}
	return err
}

func (s *Source) use(c *config.Config) {
	s.current = c
	if s.apply != nil {
		s.apply(c)
	}
}

// originFile has two lines: the UID of the namespace in which the ConfigMap was last seen, and the disks that the flags
// named then.
const originFile = "last-config.origin"

func (s *Source) flagDisks() string { return fmt.Sprintf("%q", s.Fallback.Paths(s.Node)) }

// saveOrigin is called while the ConfigMap exists. The caller holds s.mu.
func (s *Source) saveOrigin(ctx context.Context) error {
	if s.originSaved {
		return nil
	}
	namespace, err := s.Client.Namespaces().Get(ctx, s.Namespace)
	if err != nil {
		return err
	}
	s.originSaved = s.save(originFile, []byte(string(namespace.UID)+"\n"+s.flagDisks())) == nil
	return nil
}

// outlivesConfigMap reports whether the configuration stays in force though its ConfigMap is missing. It does if that
// went with its namespace, as in an uninstall: the flags would then send new volumes to disks that no one has chosen.
// The caller holds s.mu.
func (s *Source) outlivesConfigMap(ctx context.Context) (bool, error) {
	if s.current == nil || s.current == s.Fallback {
		return false, nil
	}
	namespace, err := s.Client.Namespaces().Get(ctx, s.Namespace)
	if apierrors.IsNotFound(err) || err == nil && namespace.DeletionTimestamp != nil {
		return true, nil
	}
	if err != nil {
		return false, err
	}
	// If the file cannot be read, nothing shows that the deletion was meant.
	origin, _ := os.ReadFile(filepath.Join(s.StateDir, originFile))
	uid, flags, known := strings.Cut(string(origin), "\n")
	if s.seen || known && (uid == string(namespace.UID) || flags != s.flagDisks()) {
		return false, nil
	}
	message := fmt.Sprintf("ConfigMap %s/%s is gone since the driver was last installed. "+
		"Node %s keeps to the disks that it named, %q, but a new node would not. "+
		"Make it again, from %s in the node's state folder",
		s.Namespace, s.Name, s.Node, s.current.Paths(s.Node), lastGoodFile)
	klog.InfoS(message)
	warning := kube.NewWarning(kube.NodeRef(s.Node), "ConfigMissing", message, namespace.UID, s.Node)
	_ = s.Client.Raise(ctx, warning) // the log has it
	return true, nil
}
