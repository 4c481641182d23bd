package configmap

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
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
	configKey      = "config.json"
	lastGoodFile   = "last-config.json" // empty if there was no ConfigMap
	configPatience = 5 * time.Second
)

// ConfigMap follows the ConfigMap that says what disks each node has. It keeps the last good version in the
// state folder, for a restart during a bad edit or while the API server is away.
type ConfigMap struct {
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
	// seen says that this process has seen the ConfigMap, and so in the namespace that it runs in.
	seen, originNoted bool
}

// Load gives the configuration to start with.
func (m *ConfigMap) Load(ctx context.Context) *config.Config {
	m.reloader = config.Reloader{
		Source: fmt.Sprintf("%s in ConfigMap %s/%s", configKey, m.Namespace, m.Name),
		Apply:  m.keep, Report: func(problem string) { m.problem = problem },
	}
	if saved, err := config.ReadFile(filepath.Join(m.StateDir, lastGoodFile)); err == nil && len(saved) == 0 {
		m.current = m.Fallback
	} else if err == nil {
		m.current, _, _ = config.Parse(saved)
	}
	if err := m.read(ctx); err != nil {
		klog.ErrorS(err, "Cannot read the configuration yet", "source", m.reloader.Source)
	}
	if m.current == nil {
		return &config.Config{} // no disk is better than the wrong one
	}
	return m.current
}

// Follow calls apply with each later configuration, until ctx ends.
func (m *ConfigMap) Follow(ctx context.Context, apply func(*config.Config)) {
	m.apply = apply
	// A watch says nothing of an object that does not exist, so that has to be read once.
	_ = wait.PollUntilContextCancel(ctx, time.Second, true, func(ctx context.Context) (bool, error) {
		return m.read(ctx) == nil, nil
	})
	m.Client.ConfigMaps(m.Namespace).Run(ctx, kube.Reconciler[*corev1.ConfigMap]{
		Job: "load the configuration", Fields: "metadata.name=" + m.Name,
		Reconcile: m.offer, Gone: func() error { return m.gone(ctx) },
	})
}

func (m *ConfigMap) read(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, configPatience)
	defer cancel()
	found, err := m.Client.ConfigMaps(m.Namespace).Get(ctx, m.Name)
	if apierrors.IsNotFound(err) {
		return m.gone(ctx)
	}
	if err == nil {
		_ = m.offer(ctx, found) // the watch raises the event if this could not
	}
	return err
}

func (m *ConfigMap) offer(ctx context.Context, found *corev1.ConfigMap) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if text, has := found.Data[configKey]; has {
		_ = m.reloader.Load([]byte(text)) // it reports
	} else if binary, has := found.BinaryData[configKey]; has { // where kubectl puts a file that is not UTF-8
		_ = m.reloader.Load(binary)
	} else {
		m.reloader.Reset()
		m.problem = m.reloader.Source + " is missing: add that key, or delete the ConfigMap"
	}
	m.seen = true
	return errors.Join(m.reportProblem(ctx, found), m.noteOrigin(ctx))
}

func (m *ConfigMap) reportProblem(ctx context.Context, found *corev1.ConfigMap) error {
	if m.problem == "" {
		return nil
	}
	// Every node gives it the same name, so one edit raises one event.
	sum := sha256.Sum256(fmt.Append(nil, found.UID, found.ResourceVersion, m.problem))
	about := corev1.ObjectReference{
		APIVersion: "v1", Kind: "ConfigMap", Namespace: found.Namespace, Name: found.Name, UID: found.UID,
	}
	err := Warn(ctx, m.Client, sum, about, "InvalidConfig", m.problem)
	if err == nil {
		m.problem = ""
	}
	return err
}

func (m *ConfigMap) gone(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, configPatience)
	defer cancel()
	m.mu.Lock()
	defer m.mu.Unlock()
	if kept, err := m.outlivesConfigMap(ctx); err != nil || kept {
		return err
	}
	m.reloader.Reset()
	m.problem = ""
	m.use(m.Fallback)
	if m.save(lastGoodFile, nil) == nil {
		return nil
	}
	return linux.IgnoreMissing(os.Remove(filepath.Join(m.StateDir, lastGoodFile)))
}

// keep puts a good version in force even if it cannot be saved: a full disk may be the reason for the edit.
func (m *ConfigMap) keep(c *config.Config, text []byte) {
	m.problem = ""
	m.use(c)
	_ = m.save(lastGoodFile, text) // it logs
}

func (m *ConfigMap) save(name string, text []byte) error {
	err := os.MkdirAll(m.StateDir, 0o700)
	dir, openErr := linux.OpenDir(m.StateDir, nil)
	if err = errors.Join(err, openErr); err == nil {
		defer dir.Close()
		err = dir.ReplaceFile(name, text)
	}
	if err != nil {
		klog.ErrorS(err, "Cannot save the configuration")
	}
	return err
}

func (m *ConfigMap) use(c *config.Config) {
	if m.current = c; m.apply != nil {
		m.apply(c)
	}
}
