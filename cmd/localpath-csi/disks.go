package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/localpath-csi/localpath-csi/pkg/config"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/node/records"
)

// diskFlags say where a node learns its disks from.
type diskFlags struct {
	dataDirs, memoryDisks             []string
	configJSON, configFile, configMap string
}

// follower passes each later configuration to apply, until ctx ends.
type follower func(ctx context.Context, apply func(*config.Config))

func (f *diskFlags) add(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringArrayVar(&f.dataDirs, "data-dir", []string{"/var/lib/localpath"},
		"a folder of the host to keep volumes in; repeat it for several disks")
	flags.StringArrayVar(&f.memoryDisks, "memory-disk",
		nil, "a disk that lies in memory on purpose, and is empty after each boot; repeat it for several")
	flags.StringVar(&f.configJSON, "config-json", "", "the `text` of a config.json, in place of --data-dir")
	flags.StringVar(&f.configFile, "config",
		"", "local-path's config.json, in place of --data-dir and --config-map; it is reloaded when it changes")
	flags.StringVar(&f.configMap, "config-map", "",
		"a ConfigMap in the pod's namespace whose config.json, while it exists, replaces --data-dir and --config-json")
	cmd.MarkFlagsMutuallyExclusive("data-dir", "config-json", "config")
}

// load gives the configuration to start with, and how to follow it.
func (f *nodeFlags) load(ctx context.Context, client *kube.Client) (*config.Config, follower, error) {
	if f.configFile != "" {
		return loadFile(f.configFile)
	}
	fixed, err := f.fixedConfig()
	if err != nil {
		return nil, nil, err
	}
	if f.configMap == "" {
		return fixed, func(context.Context, func(*config.Config)) {}, nil
	}
	if client == nil || os.Getenv("NAMESPACE") == "" {
		return nil, nil, fmt.Errorf("--config-map %s needs a pod with a service account and with NAMESPACE set: "+
			"elsewhere use --config", f.configMap)
	}
	source := &records.ConfigMap{
		Client: client, Namespace: os.Getenv("NAMESPACE"), Name: f.configMap,
		Node: f.name, StateDir: f.stateDir, Fallback: fixed,
	}
	return source.Load(ctx), source.Follow, nil
}

// fixedConfig is the configuration that the flags themselves hold.
func (f *nodeFlags) fixedConfig() (fixed *config.Config, err error) {
	if f.configJSON != "" {
		reloader := config.Reloader{Source: "--config-json", Apply: func(c *config.Config, _ []byte) { fixed = c }}
		err = reloader.Offer([]byte(f.configJSON))
		return fixed, err
	}
	for i, dir := range f.dataDirs {
		if absolute, err := filepath.Abs(dir); err == nil && dir != "" && f.hostRoot == "/" {
			f.dataDirs[i] = absolute
		}
	}
	if fixed, err = config.Everywhere(f.dataDirs); err != nil {
		return nil, fmt.Errorf("--data-dir: %w", err)
	}
	return fixed, nil
}

func loadFile(name string) (first *config.Config, follow follower, err error) {
	text, err := config.ReadFile(name)
	if err != nil {
		return nil, nil, fmt.Errorf("--config: %w", err)
	}
	reloader := config.Reloader{Source: name, Apply: func(c *config.Config, _ []byte) { first = c }}
	err = reloader.Offer(text)
	return first, func(ctx context.Context, apply func(*config.Config)) {
		reloader.Apply = func(c *config.Config, _ []byte) { apply(c) }
		reloader.PollFile(ctx, name)
	}, err
}
