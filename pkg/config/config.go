// Package config reads local-path-provisioner's config.json, which says what disks each node has.
package config

import (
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
	shared  nodePaths // nil if the file has only entries for classes
	byClass map[string]nodePaths
	memory  []string
}

type nodePaths map[string][]string

// Everywhere is the configuration that gives every node the same paths.
func Everywhere(paths []string) (*Config, error) {
	cleaned, err := CleanPaths(paths)
	return &Config{shared: nodePaths{anyNode: cleaned}}, err
}

// Paths lists every path that a node has for any class.
func (c *Config) Paths(node string) []string {
	paths := slices.Clone(c.shared.of(node))
	for _, entry := range c.byClass {
		paths = append(paths, entry.of(node)...)
	}
	slices.Sort(paths)
	return slices.Compact(paths)
}

// IsMemoryDisk reports whether a path is listed in memoryDisks.
func (c *Config) IsMemoryDisk(diskPath string) bool { return slices.Contains(c.memory, diskPath) }

// PerClass reports whether the paths depend on the class.
func (c *Config) PerClass() bool { return len(c.byClass) > 0 }

// ClassPaths lists the paths that a node has for one class. A class with no entry gets the top-level nodePathMap.
func (c *Config) ClassPaths(node, class string) ([]string, error) {
	if entry, listed := c.byClass[class]; listed {
		return entry.of(node), nil
	}
	if c.shared == nil && c.PerClass() {
		return nil, fmt.Errorf("config.json's storageClassConfigs has no entry %q: add one, "+
			"or set the class parameter storageClassConfig to one of %s",
			class, strings.Join(slices.Sorted(maps.Keys(c.byClass)), ", "))
	}
	return c.shared.of(node), nil
}

func (n nodePaths) of(node string) []string {
	if paths, listed := n[node]; listed {
		return paths
	}
	return n[anyNode]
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
