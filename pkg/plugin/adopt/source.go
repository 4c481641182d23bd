package adopt

import (
	"context"
	"encoding/json"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/config"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
)

const (
	sourceConfigName = "local-path-config"
	configKey        = inventory.ConfigKey
)

// sourceConfig is local-path's ConfigMap.
type sourceConfig struct {
	name    string // with its namespace
	scripts map[string]string
	paths   *config.Config
	file    configFile
}

// configFile is a config.json, as far as it is carried over.
type configFile struct {
	configEntry
	StorageClassConfigs map[string]configEntry `json:"storageClassConfigs,omitempty"`
	MemoryDisks         []string               `json:"memoryDisks,omitempty"`
	SetupCommand        string                 `json:"setupCommand,omitempty"`
	TeardownCommand     string                 `json:"teardownCommand,omitempty"`
}

type configEntry struct {
	NodePathMap          []nodePaths `json:"nodePathMap,omitzero"`
	SharedFileSystemPath string      `json:"sharedFileSystemPath,omitempty"`
}

func (f configFile) shares() []string {
	shares := []string{f.SharedFileSystemPath}
	for _, entry := range f.StorageClassConfigs {
		shares = append(shares, entry.SharedFileSystemPath)
	}
	return slices.DeleteFunc(shares, func(share string) bool { return share == "" })
}

type nodePaths struct {
	Node  string   `json:"node"`
	Paths []string `json:"paths"`
}

// findSourceConfig looks in every namespace, since kind, k3s and the chart agree only on the name. It gives nil if
// there is none.
func (m *Migration) findSourceConfig(ctx context.Context) (*sourceConfig, error) {
	if m.ConfigMap != "" {
		namespace, name, _ := strings.Cut(m.ConfigMap, "/")
		if namespace == "" || name == "" {
			return nil, fmt.Errorf("--config is %q: use NAMESPACE/NAME of local-path's ConfigMap", m.ConfigMap)
		}
		stored, err := m.Kube.CoreV1().ConfigMaps(namespace).Get(ctx, name, metav1.GetOptions{})
		if err != nil {
			return nil, fmt.Errorf("--config: %w", err)
		}
		return readSourceConfig(stored)
	}
	list, err := m.Kube.CoreV1().ConfigMaps("").List(ctx,
		metav1.ListOptions{FieldSelector: "metadata.name=" + sourceConfigName})
	if err != nil || len(list.Items) == 0 {
		return nil, err
	}
	if len(list.Items) == 1 {
		return readSourceConfig(&list.Items[0])
	}
	var names []string
	for _, stored := range list.Items {
		names = append(names, stored.Namespace+"/"+stored.Name)
	}
	return nil, fmt.Errorf("local-path has several ConfigMaps (%s): choose one with --config, "+
		"and its provisioner with --provisioner", strings.Join(names, ", "))
}

func readSourceConfig(stored *corev1.ConfigMap) (source *sourceConfig, err error) {
	source = &sourceConfig{name: stored.Namespace + "/" + stored.Name, scripts: stored.Data}
	text := []byte(stored.Data[configKey])
	if source.paths, err = config.ParseLenient(text); err == nil {
		err = json.Unmarshal(text, &source.file)
	}
	if err != nil {
		return nil, fmt.Errorf("%s of ConfigMap %s: %w", configKey, source.name, err)
	}
	return source, nil
}

// entry is what local-path uses for a class.
func (p *sourceConfig) entry(class string) (configEntry, error) {
	entry := p.file.configEntry
	if len(p.file.StorageClassConfigs) > 0 {
		entry = p.file.StorageClassConfigs[class]
	}
	switch {
	case entry.SharedFileSystemPath != "":
		return configEntry{SharedFileSystemPath: path.Clean(entry.SharedFileSystemPath)}, nil
	case len(entry.NodePathMap) == 0:
		return entry, fmt.Errorf("%s has no nodePathMap for it: add one", p.name)
	}
	return entry, nil
}

// stockLine matches each line, without quotes and braces, of the scripts that local-path, kind and k3s ship or shipped.
var stockLine = regexp.MustCompile(`^(|#.*|set -eu?|(mkdir -m 0777 -p|rm -rf) \$(VOL_DIR|absolutePath)|chmod ` +
	`70[01] \$(VOL_DIR|absolutePath)/\.\.|` +
	`while getopts m:s:p:(a:)? opt|do|done|case \$opt in|esac|[psma]\)|\w+=\$OPTARG|;;)$`)

func isStock(script string) bool {
	for line := range strings.Lines(strings.NewReplacer(`"`, "", "{", "", "}", "").Replace(script)) {
		if !stockLine.MatchString(strings.TrimSpace(line)) {
			return false
		}
	}
	return true
}

// erases is false for a teardown whose only work has been commented out or removed.
var erases = regexp.MustCompile(`(?m)^\s*rm -rf `).MatchString

func (p *sourceConfig) noteScripts(plan *Plan) {
	if p.file.SetupCommand != "" || !isStock(p.scripts["setup"]) {
		plan.addDifference(p.name + " has a custom setup, which the driver never runs. The class parameters mode, " +
			"uid, gid and sizeLimit may do its job.")
	}
	if p.mayKeepData() {
		plan.addDifference(p.name + " has a custom teardown, which the driver never runs. " +
			"Since it may have kept data, " +
			"its volumes and classes get " + archiveParameter + ": " +
			"deleted data waits until `kubectl localpath trash` purges it.")
	}
}

// mayKeepData is true unless the teardown is known to do nothing but erase.
func (p *sourceConfig) mayKeepData() bool {
	teardown := p.scripts["teardown"]
	return p.file.TeardownCommand != "" || !isStock(teardown) || teardown != "" && !erases(teardown)
}
