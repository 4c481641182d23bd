package backup

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"slices"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/uuid"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/archive"
	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/bind"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// How long binding goes on after an interrupt. It usually takes under a second.
const bindGrace = 15 * time.Second

// Request asks for a new claim. The cluster's Node, if set, is where it goes.
type Request struct {
	Claim       volume.Claim
	Label       archive.Label                     // the size and kind that it should have
	Class       string                            // default: the likeliest
	FormerClass string                            // is the likeliest, if it exists
	AccessMode  corev1.PersistentVolumeAccessMode // default: FormerModes, or else as suits the class
	FormerModes []string
}

// Plan says what an import makes. Its JSON is the plugin's output: add fields, never change them.
type Plan struct {
	Claim   volume.Claim    `json:"claim"`
	Volume  string          `json:"volume"`
	Node    string          `json:"node"`
	Path    string          `json:"path,omitempty"`
	Size    int64           `json:"sizeBytes"`
	Block   bool            `json:"block"`
	Class   string          `json:"storageClass"`
	Modes   []string        `json:"accessModes"`
	Shared  bool            `json:"shared,omitempty"` // so Node only does the work
	LeftOut nodeapi.LeftOut `json:"leftOut,omitempty"`
	Done    bool            `json:"done"`

	cluster inventory.Cluster
	class   *storagev1.StorageClass
}

// PlanImport picks a class and a node, and tries the claim and its PV on the API server. It changes nothing.
func PlanImport(ctx context.Context, c inventory.Cluster, r Request) (*Plan, error) {
	_, err := c.Kube.CoreV1().PersistentVolumeClaims(r.Claim.Namespace).Get(ctx, r.Claim.Name, metav1.GetOptions{})
	if !apierrors.IsNotFound(err) {
		return nil, cmp.Or(err, fmt.Errorf("claim %s exists, and this never writes over one: name a new claim, "+
			"or delete that one first", r.Claim))
	}
	class, err := pickClass(ctx, c, r)
	if err != nil {
		return nil, err
	}
	p := &Plan{
		Claim: r.Claim, Volume: "pvc-" + string(uuid.NewUUID()), Size: r.Label.Size, Block: r.Label.Block,
		Class: class.Name, cluster: c, class: class.StorageClass, Modes: r.FormerModes, Shared: class.share != "",
	}
	if r.AccessMode != "" || len(p.Modes) == 0 {
		p.Modes = []string{string(cmp.Or(r.AccessMode, bind.DefaultAccess(p.Shared)))}
	}
	if p.Node, err = pickNode(ctx, c, class, p.Size); err != nil {
		return nil, err
	}
	sample := nodeapi.Volume{ID: volume.ID(p.Volume), Name: p.Volume, Claim: p.Claim, Size: p.Size, Block: p.Block}
	return p, p.createPV(ctx, sample, metav1.DryRunAll)
}

// Place says where the new volume lies, to follow "on".
func (p *Plan) Place() string {
	if p.Shared {
		return inventory.Place("")
	}
	return inventory.Place(p.Node)
}

// IsBackedUp reports whether the new claim's class has a schedule of backups.
func (p *Plan) IsBackedUp() bool {
	return !volume.PolicyOf(p.class.Parameters, nil).Backups.Schedule.Never()
}

func (p *Plan) createPV(ctx context.Context, v nodeapi.Volume, dryRun ...string) error {
	return bind.CreatePV(ctx, p.cluster, inventory.Record{Node: p.Node, Volume: v}, p.class, p.Modes, dryRun...)
}

// Apply sends the archive, and makes the PV and the claim only when the node holds all of it.
// So whatever stops it before then, the node alone has to clear up, and does that unasked.
func (p *Plan) Apply(ctx context.Context, streamer Streamer, content io.Reader) error {
	imported, err := p.send(ctx, streamer, content)
	if err != nil {
		return fmt.Errorf("%w\nNothing was imported", err)
	}
	p.LeftOut = imported.LeftOut
	return p.bind(ctx, imported.Volume, "The archive is imported")
}

// ApplyBackup is Apply with a backup in place of the archive.
func (p *Plan) ApplyBackup(
	ctx context.Context, streamer Streamer, from volume.Claim, id string, report func(nodeapi.Progress) error,
) (warnings []string, err error) {
	task := nodeapi.Task{Create: &nodeapi.Create{Import: p.request(), From: from, Backup: id}}
	result, err := RunTask(ctx, streamer, p.Node, task, report)
	if err != nil {
		return nil, fmt.Errorf("%w\nNothing was restored", err)
	}
	return result.Warnings, p.bind(ctx, result.Volume, "The backup is restored")
}

// bind makes the PV and the claim for a volume that the node has filled. A failure says what was achieved.
func (p *Plan) bind(ctx context.Context, made nodeapi.Volume, achieved string) error {
	p.Path, p.Size = made.Path, made.Size
	binding, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(bindGrace, cancel) })()
	if err := p.createPV(binding, made); err != nil {
		return fmt.Errorf("%w\nWithout a PV, node %s erases the new volume within a minute", err, p.Node)
	}
	rebind, err := bind.PlanRebind(binding, p.cluster, p.Volume, p.Claim)
	if err == nil {
		err = rebind.Apply(binding)
	}
	if err != nil {
		return fmt.Errorf("%w\n%s. To give it to a claim, run\n  kubectl localpath rebind -n %s %s %s",
			err, achieved, p.Claim.Namespace, p.Volume, p.Claim.Name)
	}
	p.Done = true
	return nil
}

func (p *Plan) request() nodeapi.Import {
	annotations := maps.Clone(p.class.Annotations)
	delete(annotations, corev1.LastAppliedConfigAnnotation) // the request travels in a URL
	return nodeapi.Import{
		Name: p.Volume, Size: p.Size, Block: p.Block, Parameters: p.class.Parameters,
		Claim: p.Claim, Class: p.Class, ClassAnnotations: annotations, Provisional: true,
	}
}

func (p *Plan) send(ctx context.Context, streamer Streamer, content io.Reader) (imported nodeapi.Imported, err error) {
	request, err := json.Marshal(p.request())
	if err != nil {
		return imported, err
	}
	sending, stop := context.WithCancelCause(ctx)
	defer stop(io.EOF)
	input, answer := &watchedReader{from: archive.Interruptible(sending, content)}, answerWriter{begun: stop}
	_, err = streamer.Stream(ctx, p.Node, input, &answer, "import", "--request", string(request))
	if failure := input.failure.Load(); failure != nil {
		return imported, fmt.Errorf("read the archive: %w", *failure)
	}
	if err == nil && json.Unmarshal(answer.text, &imported) != nil {
		err = errors.New("it gave no answer")
	}
	return imported, onNode(p.Node, err)
}

// answerWriter ends the input when the node speaks. A node that has refused waits for that.
type answerWriter struct {
	text  []byte
	begun context.CancelCauseFunc
}

func (a *answerWriter) Write(p []byte) (int, error) {
	a.begun(io.EOF)
	a.text = append(a.text, p...)
	return len(p), nil
}

// watchedReader keeps a failure to read, which an exec passes off as the end of the input. It then adds a byte that
// no archive ends with: a checksum fails only after the node has got all of the archive.
type watchedReader struct {
	from    io.Reader
	failure atomic.Pointer[error]
}

func (w *watchedReader) Read(p []byte) (int, error) {
	n, err := w.from.Read(p)
	if err != nil && !errors.Is(err, io.EOF) {
		w.failure.Store(&err)
		n += copy(p[n:], "!")
	}
	return n, err
}

const defaultClassAnnotation = "storageclass.kubernetes.io/is-default-class"

type class struct {
	*storagev1.StorageClass
	parsed volume.Class
	share  string
}

func pickClass(ctx context.Context, c inventory.Cluster, r Request) (best class, err error) {
	all, err := c.Kube.StorageV1().StorageClasses().List(ctx, metav1.ListOptions{})
	if err != nil {
		return best, err
	}
	configured, unreadable := c.Config(ctx) // which only keeps a shared class from being known as one
	bestScore := -1
	for i := range all.Items {
		candidate := &all.Items[i]
		if candidate.Provisioner != volume.DriverName || r.Class != "" && candidate.Name != r.Class {
			continue
		}
		parsed, err := volume.ParseClass(candidate.Parameters)
		alike := parsed.Hard == r.Label.Hard
		if err == nil {
			parsed, err = parsed.WithAccess(r.Label.Block, "")
		}
		share := ""
		if unreadable == nil {
			share = inventory.ClassShare(configured, candidate)
		}
		if err == nil && share != "" {
			err = parsed.CheckShared()
		}
		if err != nil && r.Class != "" {
			return best, fmt.Errorf("class %s: %w", r.Class, err)
		}
		isDefault := candidate.Annotations[defaultClassAnnotation] == "true"
		score := bind.Score(alike, isDefault, share == "", len(candidate.AllowedTopologies) == 0)
		if candidate.Name == r.FormerClass {
			score = math.MaxInt
		}
		if err == nil && (score > bestScore || score == bestScore && len(candidate.Parameters) < len(best.Parameters)) {
			best, bestScore = class{candidate, parsed, share}, score
		}
	}
	switch {
	case bestScore >= 0:
		return best, nil
	case r.Class != "":
		return best, fmt.Errorf("%s has no class %q: see `kubectl get storageclass`", volume.DriverName, r.Class)
	}
	return best, fmt.Errorf("%s has no class for such a volume: see `kubectl get storageclass`", volume.DriverName)
}

// pickNode takes the node with the most room for the class. Unless it was named, it must be open to any pod.
func pickNode(ctx context.Context, c inventory.Cluster, class class, size int64) (best string, err error) {
	if class.share != "" {
		return pickSharer(ctx, c, class.share)
	}
	disks, err := c.Disks(ctx)
	if err != nil {
		return "", err
	}
	if c.Node != "" && len(disks.Unreachable) > 0 {
		return "", fmt.Errorf("node %s is unreachable: %s", c.Node, disks.Unreachable[0].Reason)
	}
	all, err := c.Kube.CoreV1().Nodes().List(ctx, metav1.ListOptions{})
	if err != nil {
		return "", err
	}
	eligible := map[string]bool{}
	for i := range all.Items {
		node := &all.Items[i]
		_, allowed := claims.AllowedTerm(class.StorageClass, node)
		eligible[node.Name] = allowed && (c.Node != "" || takesPods(node))
	}
	most, keptFree := int64(-1), int64(0)
	for _, d := range disks.Items {
		room := d.Free
		if class.parsed.Hard {
			room = d.Room
		}
		if eligible[d.Node] && d.State == nodeapi.DiskOnline &&
			(class.parsed.NodePath == "" || class.parsed.NodePath == d.Path) && room > most {
			best, most, keptFree = d.Node, room, d.KeptFree
		}
	}
	switch {
	case best == "" && c.Node != "":
		return "", fmt.Errorf("node %s has no online disk that class %s allows: see `kubectl localpath disks`",
			c.Node, class.Name)
	case best == "":
		return "", fmt.Errorf("no node without a cordon or taint has an online disk that class %s allows: "+
			"see `kubectl localpath disks`, and name one with --node", class.Name)
	case class.parsed.Hard && most < size:
		return "", fmt.Errorf("the volume needs %s, and node %s has room for %s%s: see `kubectl localpath disks`",
			volume.FormatBytes(size), best, volume.FormatBytes(most), volume.KeptFreeNote(keptFree))
	}
	return best, nil
}

func takesPods(node *corev1.Node) bool {
	return !node.Spec.Unschedulable &&
		!slices.ContainsFunc(node.Spec.Taints, func(taint corev1.Taint) bool {
			return taint.Effect != corev1.TaintEffectPreferNoSchedule
		})
}
