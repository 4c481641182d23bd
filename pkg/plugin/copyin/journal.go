package copyin

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const recordKey, holderKey, renewedKey = inventory.CopyKey, "holder", "renewed"

// record is all that it takes to finish a Step, or to give it up. Other commands read it as an
// inventory.UnfinishedCopy.
type record struct {
	Action    Action   `json:"action"`
	Node      string   `json:"node"`
	Class     string   `json:"storageClass,omitempty"`
	KeepFree  bool     `json:"keepFree,omitempty"`
	Entries   []*entry `json:"volumes"`
	Committed bool     `json:"committed,omitempty"`
	// Live says that the copier has the volumes beside the pods. It is saved before the fence.
	Live bool `json:"live,omitempty"`
}

// entry is one claim's part of a record.
type entry struct {
	Claim    volume.Claim `json:"claim"`
	ClaimUID types.UID    `json:"claimUID"`
	Size     int64        `json:"sizeBytes,omitempty"`
	Retains  bool         `json:"retains,omitempty"`
	// Old is the claim's PV as it was before it was held, and Kept names the PV that its volume gets.
	Old  *corev1.PersistentVolume `json:"old"`
	Kept string                   `json:"kept"`
	// Target names the PV of the volume that the claim gets. New is what takes the place of both at the commit.
	Target string                   `json:"target,omitempty"`
	New    *corev1.PersistentVolume `json:"new,omitempty"`
}

// name is that of the journal and of the copier.
func (r *record) name() string { return "copy-" + string(r.Entries[0].ClaimUID) }

// The claims of a copy, in the driver's namespace. No claim is ever made with a fence's name.
func (e *entry) sourceClaim() string { return "copy-source-" + string(e.ClaimUID) }
func (e *entry) fenceClaim() string  { return "copy-fence-" + string(e.ClaimUID) }

// targetClaim is readable, since lists of volumes and events show it until the switch.
func (e *entry) targetClaim() string { return shorten(e.Claim.Namespace+"."+e.Claim.Name, "") }

// shorten keeps a name with its suffix valid for an object, and distinct.
func shorten(name, suffix string) string {
	const hashLength = 1 + 16
	if room := validation.DNS1123SubdomainMaxLength - len(suffix); len(name) > room {
		sum := sha256.Sum256([]byte(name))
		name = fmt.Sprintf("%s-%x", strings.TrimRight(name[:room-hashLength], ".-"), sum[:8])
	}
	return name + suffix
}

func parseRecord(stored *corev1.ConfigMap) (r record, _ error) {
	err := json.Unmarshal([]byte(stored.Data[recordKey]), &r)
	whole := len(r.Entries) > 0 && (r.Action == Copy || r.Action == CopyBack || r.Action == GoBack)
	for _, e := range r.Entries {
		whole = whole && e != nil && e.Old != nil && (e.New != nil || !r.Committed)
	}
	if err != nil || !whole {
		return r, inventory.UnreadableCopyError(stored.Name)
	}
	return r, nil
}

func (r *Request) configMaps() typedcorev1.ConfigMapInterface {
	return r.Kube.CoreV1().ConfigMaps(v1alpha1.Namespace)
}

// unfinished reads the journals.
func (r *Request) unfinished(ctx context.Context) (records []record, _ error) {
	list, err := r.configMaps().List(ctx, metav1.ListOptions{LabelSelector: v1alpha1.CopyLabel})
	if err != nil {
		return nil, err
	}
	for i := range list.Items {
		found, err := parseRecord(&list.Items[i])
		if err != nil {
			return nil, err
		}
		records = append(records, found)
	}
	return records, nil
}

var errTakenOver = finalError{errors.New("another command has taken this copy over")}

// journal stores a record, and keeps other commands from it.
type journal struct {
	configMaps   typedcorev1.ConfigMapInterface
	name, holder string
	writing      sync.Mutex
}

func newJournal(configMaps typedcorev1.ConfigMapInterface, name string) *journal {
	return &journal{configMaps: configMaps, name: name, holder: rand.Text()}
}

func (j *journal) create(ctx context.Context, r *record) error {
	text, err := json.Marshal(r)
	if err != nil {
		return err
	}
	_, err = j.configMaps.Create(ctx, &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Name: j.name, Labels: map[string]string{v1alpha1.CopyLabel: j.name}},
		Data:       map[string]string{recordKey: string(text), holderKey: j.holder},
	}, metav1.CreateOptions{})
	if apierrors.IsAlreadyExists(err) { // perhaps from a call whose answer was lost
		return j.change(ctx, func(map[string]string) {})
	}
	return err
}

// takeOver gives the record of a command that has ended or died.
func (j *journal) takeOver(ctx context.Context) (record, error) {
	stored, err := j.configMaps.Get(ctx, j.name, metav1.GetOptions{})
	if err != nil {
		return record{}, err
	}
	found, err := parseRecord(stored)
	if err != nil {
		return found, err
	}
	if stored.Data[holderKey] != "" {
		select {
		case <-ctx.Done():
		case <-time.After(3 * heartbeat):
		}
	}
	stored.Data[holderKey] = j.holder
	if _, err = j.configMaps.Update(ctx, stored, metav1.UpdateOptions{}); kube.IsStale(err) {
		err = errors.New("another command is at work on this copy: let that end")
	}
	return found, err
}

func (j *journal) read(ctx context.Context) (*corev1.ConfigMap, error) {
	stored, err := j.configMaps.Get(ctx, j.name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) || err == nil && stored.Data[holderKey] != j.holder {
		return nil, errTakenOver
	}
	return stored, err
}

func (j *journal) change(ctx context.Context, edit func(data map[string]string)) error {
	j.writing.Lock()
	defer j.writing.Unlock()
	stored, err := j.read(ctx)
	if err != nil {
		return err
	}
	edit(stored.Data)
	_, err = j.configMaps.Update(ctx, stored, metav1.UpdateOptions{})
	return err
}

func (j *journal) save(ctx context.Context, r *record) error {
	text, err := json.Marshal(r)
	if err != nil {
		return err
	}
	return j.change(ctx, func(data map[string]string) { data[recordKey] = string(text) })
}

// renew shows that this command lives, until ctx ends or another has taken over.
func (j *journal) renew(ctx context.Context) error {
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(heartbeat):
		}
		err := j.change(ctx, func(data map[string]string) { data[renewedKey] = time.Now().Format(time.RFC3339Nano) })
		if errors.Is(err, errTakenOver) {
			return err
		}
	}
}

// leave lets the next command go on at once.
func (j *journal) leave(ctx context.Context) error {
	return j.change(ctx, func(data map[string]string) { delete(data, holderKey) })
}

func (j *journal) remove(ctx context.Context) error {
	stored, err := j.read(ctx)
	if errors.Is(err, errTakenOver) { // or a call whose answer was lost has removed it
		return nil
	}
	if err != nil {
		return err
	}
	return j.configMaps.Delete(ctx, j.name, *metav1.NewRVDeletionPrecondition(stored.ResourceVersion))
}
