// Package backup carries a claim's content between its node and a user's machine, as a tar archive. It also runs a
// node's tasks, and makes a new claim of an archive or of a backup.
package backup

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/archive"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/nodeexec"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Streamer is the part of a nodeexec.Client that carries archives.
type Streamer interface {
	Stream(ctx context.Context, node string, stdin io.Reader, stdout io.Writer, args ...string) ([]byte, error)
}

// Source is where a claim's data lies.
type Source struct {
	Node string // for a shared volume, one that serves it: its keeper, if that answers
	ID   volume.ID
}

// Find gives the source of a bound claim.
func Find(ctx context.Context, c inventory.Cluster, name volume.Claim) (Source, error) {
	core := c.Kube.CoreV1()
	claim, err := core.PersistentVolumeClaims(name.Namespace).Get(ctx, name.Name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return Source{}, fmt.Errorf("there is no claim %s: see `kubectl localpath volumes -A`", name)
	}
	if err != nil {
		return Source{}, err
	}
	explain := fmt.Sprintf("see `kubectl localpath explain -n %s %s`", name.Namespace, name.Name)
	if claim.Status.Phase != corev1.ClaimBound {
		return Source{}, fmt.Errorf("claim %s is %s, and has no volume: %s", name, claim.Status.Phase, explain)
	}
	pv, err := core.PersistentVolumes().Get(ctx, claim.Spec.VolumeName, metav1.GetOptions{})
	if err != nil {
		return Source{}, err
	}
	if pvinfo.ID(pv) == "" {
		return Source{}, fmt.Errorf("claim %s is not served by %s: if it is local-path's, "+
			"see `kubectl localpath adopt --help`", name, volume.DriverName)
	}
	if pvinfo.Shared(pv) {
		return findShared(ctx, c, name, pv)
	}
	all, err := core.Nodes().List(ctx, metav1.ListOptions{})
	if err != nil {
		return Source{}, err
	}
	node, nodeName := pvinfo.NewIndex(all.Items).Node(pv)
	if node == nil {
		return Source{}, fmt.Errorf("claim %s is on node %q, which is not in the cluster: %s", name, nodeName, explain)
	}
	return Source{Node: nodeName, ID: pvinfo.ID(pv)}, nil
}

func findShared(
	ctx context.Context, c inventory.Cluster, name volume.Claim, pv *corev1.PersistentVolume,
) (Source, error) {
	shared, err := c.Shared(ctx)
	if err != nil {
		return Source{}, err
	}
	record, err := shared.Find(pvinfo.ID(pv), pvinfo.Path(pv))
	if err != nil {
		return Source{}, fmt.Errorf("the data of claim %s cannot be had: %w", name, err)
	}
	return Source{Node: record.Via, ID: record.ID}, nil
}

// Export writes one instant of the source. The archive gets its end only when the node has confirmed all that came
// before.
func (s Source) Export(ctx context.Context, streamer Streamer, to io.Writer) (result nodeapi.Exported, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	// A runtime tells the command of a lost connection only by ending its input. The command also waits for that when
	// it is done.
	input, endInput := io.Pipe()
	defer endInput.Close()
	received, sent := io.Pipe()
	defer received.Close()
	var report []byte
	go func() {
		stderr, err := streamer.Stream(ctx, s.Node, input, sent, "export", "--until-input-ends", string(s.ID))
		report = stderr
		sent.CloseWithError(onNode(s.Node, err))
	}()
	err = archive.Relay(to, received, func(length int64) error {
		_ = endInput.Close()
		if _, err := io.Copy(io.Discard, received); err != nil {
			return err
		}
		if json.Unmarshal(report, &result) != nil || result.Bytes != length {
			return archive.ErrBrokeOff
		}
		return nil
	})
	if errors.Is(err, archive.ErrBrokeOff) {
		err = onNode(s.Node, err)
	}
	return result, err
}

// onNode words a failure of a stream. It hides the cause from errors.Is, since that may be an EOF.
func onNode(node string, err error) error {
	if err == nil {
		return nil
	}
	if _, refused := errors.AsType[*nodeexec.RefusalError](err); refused || errors.Is(err, nodeexec.ErrForbidden) ||
		errors.Is(err, nodeexec.ErrNoDriver) {
		return fmt.Errorf("node %s: %w", node, err)
	}
	return fmt.Errorf("the connection to the driver on node %s failed (%s): try again", node, err.Error())
}
