package node

import (
	"context"
	"fmt"
	"path/filepath"

	"github.com/localpath-csi/localpath-csi/pkg/config"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/node/configmap"
)

// follower passes each later configuration to apply, until ctx ends.
type follower func(ctx context.Context, apply func(*config.Config))

// loadConfig gives the configuration to start with, and how to follow it.
func (o *Options) loadConfig(ctx context.Context, client *kube.Client) (*config.Config, follower, error) {
	if o.ConfigFile != "" {
		return loadFile(o.ConfigFile)
	}
	fixed, err := o.fixedConfig()
	if err != nil {
		return nil, nil, err
	}
	if o.ConfigMap == "" {
		return fixed, func(context.Context, func(*config.Config)) {}, nil
	}
	if client == nil || o.Namespace == "" {
		return nil, nil, fmt.Errorf("--config-map %s needs a pod with a service account and with NAMESPACE set: "+
			"elsewhere use --config", o.ConfigMap)
	}
	source := &configmap.Source{
		Client: client, Namespace: o.Namespace, Name: o.ConfigMap,
		Node: o.Name, StateDir: o.StateDir, Fallback: fixed,
	}
	return source.Load(ctx), source.Follow, nil
}

// fixedConfig is the configuration that the flags themselves hold.
func (o *Options) fixedConfig() (fixed *config.Config, err error) {
	if o.ConfigJSON != "" {
		reloader := config.Reloader{Source: "--config-json", Apply: func(c *config.Config, _ []byte) { fixed = c }}
		err = reloader.Load([]byte(o.ConfigJSON))
		return fixed, err
	}
	for i, dir := range o.DataDirs {
		if absolute, err := filepath.Abs(dir); err == nil && dir != "" && o.HostRoot == "/" {
			o.DataDirs[i] = absolute
		}
	}
	if fixed, err = config.Everywhere(o.DataDirs); err != nil {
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
	err = reloader.Load(text)
	return first, func(ctx context.Context, apply func(*config.Config)) {
		reloader.Apply = func(c *config.Config, _ []byte) { apply(c) }
		reloader.PollFile(ctx, name)
	}, err
}
