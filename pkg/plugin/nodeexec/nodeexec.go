// Package nodeexec reaches the driver on each node from a user's machine, by running its subcommands through pods/exec.
package nodeexec

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/remotecommand"
	"k8s.io/client-go/util/exec"
	"k8s.io/streaming/pkg/httpstream"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
)

const (
	// Container is the driver's, in a node plugin's pod.
	Container     = "driver"
	program       = "localpath-csi"
	parallelCalls = 64
)

// Two of the reasons for which Run cannot reach a node.
var (
	ErrNoDriver  = errors.New("the driver is not running there")
	ErrForbidden = errors.New("you may not list the pods of namespace " + v1alpha1.Namespace + " and exec in them")
)

// RefusalError is a failure that the node's subcommand itself reported.
type RefusalError struct{ Message string }

func (e *RefusalError) Error() string { return e.Message }

// Client runs subcommands on nodes. It is safe for concurrent use.
type Client struct {
	config *rest.Config
	kube   kubernetes.Interface

	mu      sync.Mutex
	drivers map[string]*corev1.Pod // nil until listed, and after a call that did not arrive
}

// New makes a Client. It sends nothing yet.
func New(config *rest.Config, kube kubernetes.Interface) *Client {
	return &Client{config: config, kube: kube}
}

// Drivers gives the driver's pods by node name. Callers share the map, and must not change it.
func (c *Client) Drivers(ctx context.Context) (map[string]*corev1.Pod, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.drivers != nil {
		return c.drivers, nil
	}
	list, err := c.kube.CoreV1().Pods(v1alpha1.Namespace).List(ctx,
		metav1.ListOptions{LabelSelector: v1alpha1.NodePluginSelector})
	if apierrors.IsForbidden(err) {
		return nil, ErrForbidden
	}
	if err != nil {
		return nil, err
	}
	c.drivers = map[string]*corev1.Pod{}
	for i := range list.Items {
		pod := &list.Items[i]
		if node := pod.Spec.NodeName; node != "" &&
			(c.drivers[node] == nil || IsRunning(pod) && pod.DeletionTimestamp == nil) {
			c.drivers[node] = pod
		}
	}
	return c.drivers, nil
}

// IsRunning reports whether the driver's container runs in a pod, which may be nil.
func IsRunning(pod *corev1.Pod) bool {
	return pod != nil && slices.ContainsFunc(pod.Status.ContainerStatuses, func(status corev1.ContainerStatus) bool {
		return status.Name == Container && status.State.Running != nil
	})
}

// Run runs `localpath-csi ARGS` on a node, with stdin as JSON on its input, and decodes its output into answer.
// Either may be nil. It returns as soon as ctx ends. An error begins with the node's name.
func (c *Client) Run(ctx context.Context, node string, stdin, answer any, args ...string) error {
	if err := c.run(ctx, node, stdin, answer, args); err != nil {
		return fmt.Errorf("node %s: %w", node, err)
	}
	return nil
}

func (c *Client) run(ctx context.Context, node string, stdin, answer any, args []string) error {
	var input io.Reader
	if stdin != nil {
		text, err := json.Marshal(stdin)
		if err != nil {
			return err
		}
		input = bytes.NewReader(text)
	}
	var stdout bytes.Buffer
	if _, err := c.Stream(ctx, node, input, &stdout, args...); err != nil || answer == nil {
		return err
	}
	if err := json.Unmarshal(stdout.Bytes(), answer); err != nil {
		return fmt.Errorf("read the answer to %s: %w", args[0], err)
	}
	return nil
}

// Stream is Run for data of any length, and gives the subcommand's standard error. Its errors do not name the node.
// Success does not prove that all the data arrived, and after a failure stdin and stdout may still be in use.
func (c *Client) Stream(
	ctx context.Context, node string, stdin io.Reader, stdout io.Writer, args ...string,
) ([]byte, error) {
	drivers, err := c.Drivers(ctx)
	if err != nil {
		return nil, err
	}
	var stderr bytes.Buffer
	err = ErrNoDriver
	if pod := drivers[node]; IsRunning(pod) {
		streams := remotecommand.StreamOptions{Stdin: stdin, Stdout: stdout, Stderr: &stderr}
		err = c.exec(ctx, pod, append([]string{program, args[0], "--output=json"}, args[1:]...), streams)
	}
	if exit, ended := errors.AsType[exec.ExitError](err); ended && exit.ExitStatus() == 1 {
		return nil, &RefusalError{strings.TrimPrefix(strings.TrimSpace(stderr.String()), program+": ")}
	}
	if err != nil {
		c.mu.Lock()
		c.drivers = nil // the pod may have been replaced
		c.mu.Unlock()
		return nil, err
	}
	return stderr.Bytes(), nil
}

func (c *Client) exec(
	ctx context.Context, pod *corev1.Pod, command []string, streams remotecommand.StreamOptions,
) error {
	url := c.kube.CoreV1().RESTClient().Post().Namespace(pod.Namespace).Resource("pods").Name(pod.Name).
		SubResource("exec").VersionedParams(&corev1.PodExecOptions{
		Container: Container, Command: command, Stdin: streams.Stdin != nil, Stdout: true, Stderr: true,
	}, scheme.ParameterCodec).URL()
	return c.connect(ctx, url, streams)
}

// Attach joins the input and output of a pod that runs the driver's program, until that or ctx ends.
func (c *Client) Attach(ctx context.Context, pod *corev1.Pod, stdin io.Reader, stdout io.Writer) error {
	url := c.kube.CoreV1().RESTClient().Post().Namespace(pod.Namespace).Resource("pods").Name(pod.Name).
		SubResource("attach").
		VersionedParams(&corev1.PodAttachOptions{Container: Container, Stdin: true, Stdout: true},
			scheme.ParameterCodec).URL()
	return c.connect(ctx, url, remotecommand.StreamOptions{Stdin: stdin, Stdout: stdout})
}

func (c *Client) connect(ctx context.Context, url *url.URL, streams remotecommand.StreamOptions) error {
	webSocket, err := remotecommand.NewWebSocketExecutor(c.config, http.MethodGet, url.String())
	if err != nil {
		return err
	}
	post, config := &forbiddenDetector{}, rest.CopyConfig(c.config)
	config.Wrap(func(next http.RoundTripper) http.RoundTripper {
		post.next = next
		return post
	})
	spdy, err := remotecommand.NewSPDYExecutor(config, http.MethodPost, url)
	if err != nil {
		return err
	}
	executor, err := remotecommand.NewFallbackExecutor(webSocket, spdy, func(err error) bool {
		return httpstream.IsUpgradeFailure(err) || httpstream.IsHTTPSProxyError(err)
	})
	if err != nil {
		return err
	}
	// The executors do not watch ctx while they wait for the upgrade, which is where a dead node stalls them.
	done := make(chan error, 1)
	go func() { done <- executor.StreamWithContext(ctx, streams) }()
	select {
	case err = <-done:
	case <-ctx.Done():
		err = ctx.Err()
	}
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if post.forbidden.Load() {
		return ErrForbidden
	}
	return shortenDialError(err)
}

// forbiddenDetector notes the API server's refusal of an exec, of which the SPDY executor keeps only the text.
type forbiddenDetector struct {
	next      http.RoundTripper
	forbidden atomic.Bool
}

func (d *forbiddenDetector) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := d.next.RoundTrip(request)
	// A kubelet that refuses the API server does so in plain text.
	d.forbidden.Store(err == nil && response.StatusCode == http.StatusForbidden &&
		response.Header.Get("Content-Type") == "application/json")
	return response, err
}

// shortenDialError drops the kubelet's long URL from the API server's failure to reach it. client-go passes that on as
// bare text. Only the wording depends on the match.
func shortenDialError(err error) error {
	before, address, found := strings.Cut(fmt.Sprint(err), "dial tcp ")
	if found && strings.Contains(before, "Internal error occurred") {
		return errors.New("the API server cannot reach its kubelet at " + address)
	}
	return err
}

// Runner runs a subcommand on a node, as Client does.
type Runner interface {
	Run(ctx context.Context, node string, stdin, answer any, args ...string) error
}

// Driver is a Runner that also knows the driver's pods.
type Driver interface {
	Runner
	Drivers(ctx context.Context) (map[string]*corev1.Pod, error)
}

// Answer is what one node said, or why it said nothing.
type Answer[T any] struct {
	Node  string
	Value T
	Err   error
}

// RunWithin is Run with a timeout, which its error names.
func RunWithin(
	ctx context.Context, runner Runner, timeout time.Duration, node string, stdin, answer any, args ...string,
) error {
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, fmt.Errorf("no answer within %v", timeout))
	defer cancel()
	return runner.Run(ctx, node, stdin, answer, args...)
}

// Ask runs a subcommand on all these nodes at once, each with the timeout. The answers are in the nodes' order.
func Ask[T any](ctx context.Context, runner Runner, names []string, timeout time.Duration, args ...string) []Answer[T] {
	answers := make([]Answer[T], len(names))
	var calls errgroup.Group
	calls.SetLimit(parallelCalls)
	for i, node := range names {
		calls.Go(func() error {
			answers[i].Node = node
			answers[i].Err = RunWithin(ctx, runner, timeout, node, nil, &answers[i].Value, args...)
			return nil
		})
	}
	_ = calls.Wait() // each failure is in its answer
	return answers
}
