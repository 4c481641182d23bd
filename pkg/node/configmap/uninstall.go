package configmap

import (
	"context"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"
)

// originFile has two lines: the UID of the namespace in which the ConfigMap was last seen, and the disks that the flags
// named then.
const originFile = "last-config.origin"

func (m *ConfigMap) flagDisks() string { return fmt.Sprintf("%q", m.Fallback.Paths(m.Node)) }

// noteOrigin is called while the ConfigMap exists. The caller holds m.mu.
func (m *ConfigMap) noteOrigin(ctx context.Context) error {
	if m.originNoted {
		return nil
	}
	namespace, err := m.Client.Namespaces().Get(ctx, m.Namespace)
	if err != nil {
		return err
	}
	m.originNoted = m.save(originFile, []byte(string(namespace.UID)+"\n"+m.flagDisks())) == nil
	return nil
}

// outlivesConfigMap reports whether the configuration stays in force though its ConfigMap is missing. It does if that
// went with its namespace, as in an uninstall: the flags would then send new volumes to disks that no one has chosen.
// The caller holds m.mu.
func (m *ConfigMap) outlivesConfigMap(ctx context.Context) (bool, error) {
	if m.current == nil || m.current == m.Fallback {
		return false, nil
	}
	namespace, err := m.Client.Namespaces().Get(ctx, m.Namespace)
	if apierrors.IsNotFound(err) || err == nil && namespace.DeletionTimestamp != nil {
		return true, nil
	}
	if err != nil {
		return false, err
	}
	// without it, nothing shows that the deletion was meant
	origin, _ := os.ReadFile(filepath.Join(m.StateDir, originFile))
	uid, flags, known := strings.Cut(string(origin), "\n")
	if m.seen || known && (uid == string(namespace.UID) || flags != m.flagDisks()) {
		return false, nil
	}
	message := fmt.Sprintf("ConfigMap %s/%s is gone since the driver was last installed. "+
		"Node %s keeps to the disks that it named, %q, but a new node would not. "+
		"Make it again, from %s in the node's state folder",
		m.Namespace, m.Name, m.Node, m.current.Paths(m.Node), lastGoodFile)
	klog.InfoS(message)
	about := corev1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: m.Node, UID: types.UID(m.Node)}
	identity := sha256.Sum256(fmt.Append(nil, namespace.UID, m.Node))
	_ = Warn(ctx, m.Client, identity, about, "ConfigMissing", message) // the log has it
	return true, nil
}
