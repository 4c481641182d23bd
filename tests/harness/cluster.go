// Package harness runs tests and benchmarks against a real Kubernetes cluster: by default the one
// that tests/lab/cluster builds on this machine.
//
// Start gives a Cluster, and Cluster.Scenario gives one test a namespace and the verbs to use it.
// These variables choose the cluster. The user's own kubeconfig is never read.
//
//	E2E_KUBECONFIG=file  use that cluster, whose nodes must already have the driver's image
//	E2E_KEEP_LAB=1       use the lab if it is up, and leave it up
//	LAB_NAME, LAB_DIR    as for tests/lab/cluster; the name defaults to e2e
package harness

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/localpath-csi/localpath-csi/pkg/kube"
)

// ErrUnavailable marks an error from Start that a missing prerequisite caused.
var ErrUnavailable = errors.New("no cluster to test on")

// Cluster is a running cluster and an administrator's access to it.
type Cluster struct {
	Client kubernetes.Interface
	API    *kube.Client // for the driver's own resources

	repo       string
	kubeconfig string
	lab        *lab // nil on a cluster that E2E_KUBECONFIG names
	snapshots  bool // set by UseSnapshots
}

// Start starts or reaches the cluster. A lab that it starts ends with Close, or else with this process.
func Start() (*Cluster, error) {
	repo, err := findRepo()
	if err != nil {
		return nil, err
	}
	c := &Cluster{repo: repo, kubeconfig: os.Getenv("E2E_KUBECONFIG")}
	if c.kubeconfig == "" {
		if c.lab, err = startLab(repo); err != nil {
			return nil, err
		}
		c.kubeconfig = filepath.Join(c.lab.dir, "admin.conf")
	}
	if err := c.connect(); err != nil {
		return nil, errors.Join(fmt.Errorf("reach the cluster in %s: %w", c.kubeconfig, err), c.Close())
	}
	return c, nil
}

func (c *Cluster) connect() error {
	file, err := clientcmd.LoadFromFile(c.kubeconfig)
	if err != nil {
		return err
	}
	if err := clientcmd.ResolveLocalPaths(file); err != nil {
		return err
	}
	config, err := clientcmd.NewDefaultClientConfig(*file, nil).ClientConfig()
	if err != nil {
		return err
	}
	config.QPS = -1
	if c.lab != nil {
		config.Dial = c.lab.dial
		config.Proxy = noProxy
	}
	if c.Client, err = kubernetes.NewForConfig(config); err != nil {
		return err
	}
	if c.API, err = kube.New(*config); err != nil {
		return err
	}
	_, err = c.Client.Discovery().ServerVersion()
	return err
}

// Close takes down the lab that Start started.
func (c *Cluster) Close() error {
	if c.lab == nil {
		return nil
	}
	return c.lab.close()
}

// Path is the absolute path of a file in the repository.
func (c *Cluster) Path(name string) string { return filepath.Join(c.repo, name) }

// moduleDir is the source of a Go module, at the version that one of tests/lab/tools pins.
func (c *Cluster) moduleDir(tool, module string) (string, error) {
	tools := c.Path("tests/lab/tools/" + tool)
	if _, err := output(exec.Command("go", "-C", tools, "mod", "download", module)); err != nil {
		return "", err
	}
	return output(exec.Command("go", "-C", tools, "list", "-m", "-f", "{{.Dir}}", module))
}

// LoadImages imports image archives into every node of the lab, later nodes included.
func (c *Cluster) LoadImages(archives ...string) error {
	if c.lab == nil {
		return errors.New("images can be loaded only into the lab")
	}
	_, err := c.lab.change(append([]string{"load"}, archives...)...)
	return err
}

// Kubectl runs kubectl against the cluster and returns what it printed.
func (c *Cluster) Kubectl(args ...string) (string, error) { return c.kubectl("", args...) }

// Apply runs kubectl apply on the text of a manifest.
func (c *Cluster) Apply(manifest string) error {
	// Without the marker, kubectl 1.30 takes YAML that begins with a brace for JSON.
	_, err := c.kubectl("---\n"+manifest, "apply", "--filename=-")
	return err
}

func (c *Cluster) kubectl(input string, args ...string) (string, error) {
	command := []string{"kubectl", "--kubeconfig=" + c.kubeconfig}
	if c.lab != nil {
		command = []string{c.lab.script, "run", "kubectl"}
	}
	return c.run(input, append(command, args...)...)
}

func (c *Cluster) run(input string, command ...string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), waitLimit())
	defer cancel()
	cmd := exec.CommandContext(ctx, command[0], command[1:]...)
	cmd.Stdin = strings.NewReader(input)
	if c.lab != nil {
		cmd.Env = c.lab.environment()
	}
	return output(cmd)
}

// output returns a command's trimmed output. An error holds all that it printed, but not the
// command, so that a test which looks for words in the error cannot find its own.
func output(cmd *exec.Cmd) (string, error) {
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = &stdout, &stderr, 5*time.Second
	if err := cmd.Run(); err != nil {
		return "", fmt.Errorf("%w: %s", err, strings.TrimSpace(stdout.String()+stderr.String()))
	}
	return strings.TrimSpace(stdout.String()), nil
}

func findRepo() (string, error) {
	start, err := os.Getwd()
	if err != nil {
		return "", err
	}
	for dir := start; dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, manifestFile)); err == nil {
			return dir, nil
		}
	}
	return "", fmt.Errorf("no %s above %s: run from inside the repository", manifestFile, start)
}
