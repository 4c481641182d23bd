package config

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// MaxBytes is the size of the largest file, which is also that of a ConfigMap.
const MaxBytes = 1 << 20

// As in local-path, keys match in any case.
type file struct {
	classEntry
	StorageClassConfigs map[string]classEntry
	MemoryDisks         []string
	SetupCommand        string
	TeardownCommand     string
}

type classEntry struct {
	NodePathMap []struct {
		Node  string
		Paths []string
	}
	SharedFileSystemPath string
}

// Parse reads a config.json. The warnings name what it ignored.
func Parse(data []byte) (config *Config, warnings []string, err error) {
	f, text, err := decode(data)
	if err != nil {
		return nil, nil, err
	}
	if err := f.unsupported(); err != nil {
		return nil, nil, err
	}
	if warnings, err = checkKeys(text); err != nil {
		return nil, nil, err
	}
	if f.isEmpty() && len(f.StorageClassConfigs) == 0 {
		return nil, nil, errors.New(strings.Join(append(warnings,
			"it has no nodePathMap or sharedFileSystemPath: add one"), "; "))
	}
	if config, err = f.config(); err != nil {
		return nil, nil, err
	}
	if err := config.checkShares(); err != nil {
		return nil, nil, err
	}
	return config, append(warnings, config.impossibleNodes()...), nil
}

// checkShares keeps a share's volumes and a disk's, or two shares', from lying in one another.
func (c *Config) checkShares() error {
	shares := c.Shares()
	for i, share := range shares {
		others := slices.Clone(shares[:i])
		for _, e := range c.entries() {
			others = slices.Concat(others, slices.Concat(slices.Collect(maps.Values(e.nodes))...))
		}
		for _, other := range others {
			if strings.HasPrefix(share+"/", other+"/") || strings.HasPrefix(other, share+"/") {
				return fmt.Errorf("sharedFileSystemPath %q overlaps path %q: give each a folder of its own",
					share, other)
			}
		}
	}
	return nil
}

var nodeName = regexp.MustCompile(`^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$`)

// impossibleNodes warns of entries that can match no Node, whose nodes would quietly get the default paths.
func (c *Config) impossibleNodes() (warnings []string) {
	for _, e := range c.entries() {
		for node := range e.nodes {
			if node != anyNode && !nodeName.MatchString(node) {
				warnings = append(warnings, fmt.Sprintf("no Node can be named %.80q: "+
					"write it as `kubectl get nodes` does, or as %s", node, anyNode))
			}
		}
	}
	slices.Sort(warnings)
	return slices.Compact(warnings)
}

// ParseLenient also takes the settings that Parse refuses as unsupported, to find where local-path keeps volumes.
func ParseLenient(data []byte) (*Config, error) {
	f, _, err := decode(data)
	if err != nil {
		return nil, err
	}
	return f.config()
}

func decode(data []byte) (f file, text []byte, err error) {
	if len(data) > MaxBytes {
		return f, nil, fmt.Errorf("it is over %d bytes: shorten it", MaxBytes)
	}
	if text, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), data); err != nil {
		return f, nil, err
	}
	if !utf8.Valid(text) { // JSON would quietly change such a path
		return f, nil, errors.New("it is not UTF-8: save it as that")
	}
	err = json.Unmarshal(text, &f)
	line := func(offset int64) int { return bytes.Count(text[:offset], []byte("\n")) + 1 }
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		err = fmt.Errorf("line %d: %w: write plain JSON, with double quotes, "+
			"no comments and no comma after a last item", line(syntax.Offset), err)
	} else if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		want := map[reflect.Kind]string{reflect.Slice: "a list in [ ]", reflect.String: "text in quotes"}
		err = fmt.Errorf("line %d: found a JSON %s: write %s there", line(wrong.Offset), wrong.Value,
			cmp.Or(want[wrong.Type.Kind()], "an object in { }"))
	}
	return f, text, err
}

func (f *file) unsupported() error {
	for name, command := range map[string]string{"setupCommand": f.SetupCommand, "teardownCommand": f.TeardownCommand} {
		if command != "" {
			return fmt.Errorf("%s is not supported: use the class's mode, uid, gid, sizeLimit or keepDeletedFor", name)
		}
	}
	return nil
}

func (f *file) config() (config *Config, err error) {
	config = &Config{byClass: map[string]*entry{}}
	if config.memory, err = CleanPaths(f.MemoryDisks); err != nil {
		return nil, fmt.Errorf("memoryDisks: %w", err)
	}
	if !f.isEmpty() {
		if config.top, err = f.entry(); err != nil {
			return nil, err
		}
	}
	for _, class := range slices.Sorted(maps.Keys(f.StorageClassConfigs)) {
		if config.byClass[class], err = f.StorageClassConfigs[class].entry(); err != nil {
			return nil, fmt.Errorf("class %q: %w", class, err)
		}
	}
	return config, nil
}

func (e classEntry) isEmpty() bool { return e.NodePathMap == nil && e.SharedFileSystemPath == "" }

func (e classEntry) entry() (*entry, error) {
	switch {
	case e.SharedFileSystemPath == "":
		nodes, err := e.nodePaths()
		return &entry{nodes: nodes}, err
	case len(e.NodePathMap) > 0:
		return nil, errors.New("nodePathMap and sharedFileSystemPath are both given: keep one, " +
			"and give the other an entry of its own in storageClassConfigs")
	}
	cleaned, err := CleanPaths([]string{e.SharedFileSystemPath})
	if err != nil {
		return nil, fmt.Errorf("sharedFileSystemPath: %w", err)
	}
	return &entry{share: cleaned[0]}, nil
}

func (e classEntry) nodePaths() (map[string][]string, error) {
	nodes := map[string][]string{}
	for i, entry := range e.NodePathMap {
		// No node's name has a space, so trimming can only fix a typo.
		node := strings.TrimSpace(entry.Node)
		if node == "" {
			return nil, fmt.Errorf("entry %d of nodePathMap names no node: give it a \"node\"", i+1)
		}
		if _, twice := nodes[node]; twice {
			return nil, fmt.Errorf("node %q is listed twice: join its entries", node)
		}
		paths, err := CleanPaths(entry.Paths)
		if err != nil {
			return nil, fmt.Errorf("node %q: %w", node, err)
		}
		nodes[node] = paths
	}
	return nodes, nil
}
