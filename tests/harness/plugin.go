package harness

import (
	"bytes"
	"context"
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"time"
)

var pluginBuild struct {
	sync.Once
	err error
}

// PluginPath builds kubectl-localpath, once in a run, and says where it is.
func (c *Cluster) PluginPath() (string, error) {
	path := filepath.Join(c.repo, "bin", "test", "kubectl-localpath")
	pluginBuild.Do(func() {
		build := exec.Command("go", "build", "-ldflags=-s -w", "-o", path, "./cmd/kubectl-localpath")
		build.Dir, build.Env = c.repo, append(build.Environ(), "CGO_ENABLED=0")
		_, pluginBuild.err = output(build)
	})
	return path, pluginBuild.err
}

// PluginCommand prepares `kubectl localpath ARGS` against the cluster, for a test that signals it or gives it a
// terminal.
func (c *Cluster) PluginCommand(ctx context.Context, args ...string) (*exec.Cmd, error) {
	path, err := c.PluginPath()
	if err != nil {
		return nil, err
	}
	return c.Command(ctx, path, args...), nil
}

// Command prepares a program of this machine to run with the cluster in reach and in KUBECONFIG.
func (c *Cluster) Command(ctx context.Context, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Env = append(cmd.Environ(), "KUBECONFIG="+c.kubeconfig)
	if c.lab != nil {
		cmd = exec.CommandContext(ctx, c.lab.script, append([]string{"run", program}, args...)...)
		cmd.Env = c.lab.environment()
	}
	cmd.WaitDelay = 5 * time.Second
	return cmd
}

// PluginStreams runs `kubectl localpath ARGS` with no terminal, and returns its two outputs trimmed, also when it
// fails.
func (c *Cluster) PluginStreams(args ...string) (stdout, stderr string, err error) {
	if _, err := c.PluginPath(); err != nil { // before the clock starts
		return "", "", err
	}
	ctx, cancel := context.WithTimeout(context.Background(), waitLimit())
	defer cancel()
	cmd, err := c.PluginCommand(ctx, args...)
	if err != nil {
		return "", "", err
	}
	var out, errOut bytes.Buffer
	cmd.Stdout, cmd.Stderr = &out, &errOut
	err = cmd.Run()
	return strings.TrimSpace(out.String()), strings.TrimSpace(errOut.String()), err
}

// Plugin is PluginStreams for the standard output alone. An error holds all that was printed.
func (c *Cluster) Plugin(args ...string) (string, error) {
	stdout, stderr, err := c.PluginStreams(args...)
	if err != nil {
		return "", fmt.Errorf("%w: %s", err, strings.TrimSpace(stdout+"\n"+stderr))
	}
	return stdout, nil
}
