// Package config reads local-path-provisioner's config.json, which says what disks each node has.
package config

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
	"unicode"
)

// anyNode is the entry that serves the nodes with none of their own.
const anyNode = "DEFAULT_PATH_FOR_NON_LISTED_NODES"

// Config says which paths each node has, for all classes or for each.
type Config struct {
	top     *entry // nil if the file has only entries for classes
	byClass map[string]*entry
	memory  []string
}

// entry has either the nodes' own disks or a share.
type entry struct {
	nodes map[string][]string
	share string
}

// Everywhere is the configuration that gives every node the same paths.
func Everywhere(paths []string) (*Config, error) {
	cleaned, err := CleanPaths(paths)
	return &Config{top: &entry{nodes: map[string][]string{anyNode: cleaned}}}, err
}

func (c *Config) entries() []*entry {
	all := slices.Collect(maps.Values(c.byClass))
	if c.top != nil {
		all = append(all, c.top)
	}
	return all
}

// Paths lists every path that a node has for any class.
func (c *Config) Paths(node string) (paths []string) {
	for _, e := range c.entries() {
		paths = append(paths, e.disksOf(node)...)
	}
	slices.Sort(paths)
	return slices.Compact(paths)
}

// Shares lists the sharedFileSystemPath of every class that has one.
func (c *Config) Shares() (paths []string) {
	for _, e := range c.entries() {
		if e.share != "" {
			paths = append(paths, e.share)
		}
	}
	slices.Sort(paths)
	return slices.Compact(paths)
}

// ClassShare is the sharedFileSystemPath of a class, or empty if its volumes are not shared.
func (c *Config) ClassShare(class string) string {
	return cmp.Or(c.byClass[class], c.top, &entry{}).share
}

// IsMemoryDisk reports whether a path is listed in memoryDisks.
func (c *Config) IsMemoryDisk(diskPath string) bool { return slices.Contains(c.memory, diskPath) }

// PerClass reports whether the paths depend on the class.
func (c *Config) PerClass() bool { return len(c.byClass) > 0 }

// ClassPaths lists the paths that a node has for one class. A class with no entry gets the top-level nodePathMap.
func (c *Config) ClassPaths(node, class string) ([]string, error) {
	e := cmp.Or(c.byClass[class], c.top)
	if e == nil && c.PerClass() {
		return nil, fmt.Errorf("config.json's storageClassConfigs has no entry %q: add one, "+
			"or set the class parameter storageClassConfig to one of %s",
			class, strings.Join(slices.Sorted(maps.Keys(c.byClass)), ", "))
	}
	return cmp.Or(e, &entry{}).disksOf(node), nil
}

func (e *entry) disksOf(node string) []string {
	if paths, listed := e.nodes[node]; listed {
		return paths
	}
	return e.nodes[anyNode]
}

// CleanPaths checks the paths of disks, and gives each in its shortest form.
func CleanPaths(paths []string) ([]string, error) {
	var cleaned []string
	for _, p := range paths {
		clean := path.Clean(p)
		switch {
		case p == "":
			return nil, errors.New("empty path: remove it")
		case p != strings.TrimSpace(p) || strings.ContainsFunc(p, unicode.IsControl):
			return nil, fmt.Errorf("path %q has a control character, or a space at one end: remove that", p)
		case !path.IsAbs(p) || clean == "/":
			return nil, fmt.Errorf("path %q is not allowed: use an absolute path other than /", p)
		case slices.Contains(cleaned, clean):
			return nil, fmt.Errorf("path %q is listed twice: remove one", p)
		}
		cleaned = append(cleaned, clean)
	}
	return cleaned, nil
}
