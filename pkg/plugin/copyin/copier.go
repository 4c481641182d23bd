package copyin

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/nodeexec"
)

// copierPod ends with its input, so a plugin that dies leaves no volume mounted. It has no fsGroup, which would change
// the files. It is privileged to read and set every attribute, and so that SELinux leaves the app's labels alone.
func (r *run) copierPod(driver *corev1.Pod) *corev1.Pod {
	model := driver.Spec.Containers[slices.IndexFunc(driver.Spec.Containers, func(c corev1.Container) bool {
		return c.Name == nodeexec.Container
	})]
	container := corev1.Container{
		Name: nodeexec.Container, Image: model.Image, ImagePullPolicy: model.ImagePullPolicy,
		Resources: model.Resources, Args: []string{"copier"}, Stdin: true, StdinOnce: true,
		SecurityContext:          &corev1.SecurityContext{Privileged: new(true), ReadOnlyRootFilesystem: new(true)},
		TerminationMessagePolicy: corev1.TerminationMessageFallbackToLogsOnError,
	}
	var volumes []corev1.Volume
	mount := func(e *entry, claim, folder string, readOnly bool) {
		name, at := "volume-"+strconv.Itoa(len(volumes)), path.Join(folder, e.Claim.Name)
		// Only the container's view is read-only: the driver is asked for the same mount as the app has.
		volumes = append(volumes, corev1.Volume{Name: name, VolumeSource: corev1.VolumeSource{
			PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim},
		}})
		if pvinfo.IsBlock(e.Old) {
			container.VolumeDevices = append(container.VolumeDevices, corev1.VolumeDevice{Name: name, DevicePath: at})
			return
		}
		container.VolumeMounts = append(container.VolumeMounts,
			corev1.VolumeMount{Name: name, MountPath: at, ReadOnly: readOnly})
	}
	for _, e := range r.Entries {
		container.Args = append(container.Args, e.Claim.Name)
		mount(e, e.sourceClaim(), nodeapi.CopyFrom, true)
		mount(e, e.targetClaim(), nodeapi.CopyTo, false)
	}
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: r.name(), Labels: map[string]string{v1alpha1.CopyLabel: r.name()}},
		Spec: corev1.PodSpec{
			NodeName: r.record.Node, Containers: []corev1.Container{container}, Volumes: volumes,
			RestartPolicy: corev1.RestartPolicyNever, AutomountServiceAccountToken: new(false),
			ImagePullSecrets: driver.Spec.ImagePullSecrets, DNSPolicy: corev1.DNSDefault,
			Tolerations: []corev1.Toleration{{Operator: corev1.TolerationOpExists}},
		},
	}
}

// checkBound spares the copier the kubelet's wait after a mount that came too early.
func (r *run) checkBound(ctx context.Context, e *entry) error {
	for _, name := range []string{e.sourceClaim(), e.targetClaim()} {
		claim, err := r.API.Claims(v1alpha1.Namespace).Get(ctx, name)
		if err != nil {
			return err
		}
		if claim.Status.Phase != corev1.ClaimBound {
			// If Kubernetes saw the claim before its PV's reservation, it would look again only in up to 15 s.
			err := r.API.Claims(claim.Namespace).Annotate(ctx, name, v1alpha1.ReboundToAnnotation,
				time.Now().Format(time.RFC3339))
			return cmp.Or(err,
				fmt.Errorf("claim %s/%s is not bound%s", claim.Namespace, name, r.lastWarning(ctx, claim)))
		}
	}
	return nil
}

func (r *run) runCopier(ctx context.Context) (*corev1.Pod, error) {
	pods := r.API.Pods(v1alpha1.Namespace)
	pod, err := orNil(pods.Get(ctx, r.name()))
	if err != nil {
		return nil, err
	}
	if pod == nil {
		drivers, err := r.Nodes.Drivers(ctx)
		if err != nil {
			return nil, err
		}
		if !nodeexec.IsRunning(drivers[r.record.Node]) {
			return nil, finalf("node %s: %w", r.record.Node, nodeexec.ErrNoDriver)
		}
		err = pods.Create(ctx, r.copierPod(drivers[r.record.Node]))
		return nil, cmp.Or(err, errors.New("the copier has not started"))
	}
	if schedule.Finished(pod) {
		return nil, finalf("the copier has ended%s", whyEnded(pod))
	}
	if !nodeexec.IsRunning(pod) {
		warning := r.lastWarning(ctx, pod)
		r.doing("mounting the volumes on node %s%s", r.record.Node, warning)
		return nil, fmt.Errorf("pod %s/%s has not started%s", pod.Namespace, pod.Name, warning)
	}
	return pod, nil
}

func whyEnded(pod *corev1.Pod) string {
	for _, status := range pod.Status.ContainerStatuses {
		if ended := status.State.Terminated; ended != nil {
			return fmt.Sprintf(" (%s, status %d)", ended.Reason, ended.ExitCode)
		}
	}
	return ": " + cmp.Or(pod.Status.Message, string(pod.Status.Phase))
}

// removeCopier succeeds once the pod has gone, and with it its mounts.
func (r *run) removeCopier(ctx context.Context) error {
	pods := r.API.Pods(v1alpha1.Namespace)
	pod, err := orNil(pods.Get(ctx, r.name()))
	if pod == nil {
		return err
	}
	if pod.DeletionTimestamp == nil {
		err = kube.IgnoreNotFound(pods.Remove(ctx, pod, nil))
	}
	return cmp.Or(err, fmt.Errorf("pod %s/%s has not stopped. "+ifNodeIsDead, pod.Namespace, pod.Name, r.record.Node))
}

// copier is the connection to that pod.
type copier struct {
	run     *run
	orders  chan nodeapi.CopyOrder
	reports chan nodeapi.CopyReport
	life    context.Context // its cause says why the connection has ended
	close   func()
}

func (r *run) startCopier(ctx context.Context) (*copier, error) {
	if err := r.awaitEach(ctx, apiPatience, r.checkBound); err != nil {
		return nil, err
	}
	var pod *corev1.Pod
	if err := await(ctx, driverPatience, func(ctx context.Context) (err error) {
		pod, err = r.runCopier(ctx)
		return err
	}); err != nil {
		return nil, err
	}
	life, end := context.WithCancelCause(ctx)
	c := &copier{
		run: r, life: life, close: func() { end(nil) },
		orders: make(chan nodeapi.CopyOrder, 1), reports: make(chan nodeapi.CopyReport),
	}
	input, toInput := io.Pipe()
	fromOutput, output := io.Pipe()
	context.AfterFunc(life, func() {
		_ = toInput.Close()
		_ = fromOutput.Close()
	})
	go func() { output.CloseWithError(r.Nodes.Attach(life, pod, input, output)) }()
	go func() { end(c.send(json.NewEncoder(toInput))) }()
	go func() { end(c.receive(json.NewDecoder(fromOutput))) }()
	return c, nil
}

func (c *copier) send(input *json.Encoder) error {
	for {
		var order nodeapi.CopyOrder
		select {
		case <-c.life.Done():
			return nil
		case order = <-c.orders:
		case <-time.After(nodeapi.CopySilence / 6):
		}
		if err := input.Encode(order); err != nil {
			return err
		}
	}
}

func (c *copier) receive(output *json.Decoder) error {
	for {
		var report nodeapi.CopyReport
		if err := output.Decode(&report); err != nil {
			return err
		}
		select {
		case <-c.life.Done():
			return nil
		case c.reports <- report:
		}
	}
}

// pass has the copier do one. Meanwhile it calls check, unless that is nil, now and then.
func (c *copier) pass(
	ctx context.Context, pass nodeapi.CopyPass, doing string, check func(context.Context) error,
) error {
	c.run.doing("%s", doing)
	c.orders <- nodeapi.CopyOrder{
		Pass: pass, KeepFree: c.run.KeepFree, Undo: c.run.Action == CopyBack, Paths: c.run.paths,
	}
	for checked := time.Now(); ; {
		select {
		case <-c.life.Done():
			return laterError{fmt.Errorf("the connection to the copier on node %s has ended: %w", c.run.record.Node,
				context.Cause(c.life))}
		case <-time.After(nodeapi.CopySilence):
			return laterError{fmt.Errorf("the copier on node %s has stopped answering", c.run.record.Node)}
		case report := <-c.reports:
			if report.Error != "" {
				return errors.New(report.Error)
			}
			if report.Done {
				return nil
			}
			c.run.report(Progress{Doing: doing, Read: report.Read, Total: report.Total})
		}
		if check != nil && time.Since(checked) > heartbeat {
			if err := check(ctx); err != nil {
				return err
			}
			checked = time.Now()
		}
	}
}
