package inventory

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// CopyKey is the entry of a ConfigMap that records an `adopt --copy`.
const CopyKey = "copy.json"

// The actions that such a record can have.
const (
	CopyAction     = "copy"
	CopyBackAction = "copyBack"
	GoBackAction   = "goBack"
)

// UnfinishedCopy is what other commands need of that record, which package copyin writes. In the middle of a copy a
// claim is Lost and a volume has no PV, and only the record says that nothing is to be recovered or erased.
type UnfinishedCopy struct {
	Name      string        `json:"-"`
	Action    string        `json:"action"`
	Committed bool          `json:"committed"`
	Claims    []CopiedClaim `json:"volumes"`
}

// CopiedClaim is one claim of an UnfinishedCopy.
type CopiedClaim struct {
	Claim  volume.Claim            `json:"claim"`
	UID    types.UID               `json:"claimUID"`
	Old    corev1.PersistentVolume `json:"old"`
	New    corev1.PersistentVolume `json:"new"` // empty before the commit
	Kept   string                  `json:"kept"`
	Target string                  `json:"target"`
}

// UnfinishedCopies lists those that run, and those whose command has died.
func (c Cluster) UnfinishedCopies(ctx context.Context) (copies []UnfinishedCopy, _ error) {
	list, err := c.Kube.CoreV1().ConfigMaps(v1alpha1.Namespace).
		List(ctx, metav1.ListOptions{LabelSelector: v1alpha1.CopyLabel})
	if err != nil {
		return nil, err
	}
	for _, stored := range list.Items {
		found := UnfinishedCopy{Name: stored.Name}
		if json.Unmarshal([]byte(stored.Data[CopyKey]), &found) != nil || len(found.Claims) == 0 {
			return nil, UnreadableCopyError(stored.Name)
		}
		copies = append(copies, found)
	}
	return copies, nil
}

// UnreadableCopyError names the ConfigMap of a copy.
type UnreadableCopyError string

func (u UnreadableCopyError) Error() string {
	return fmt.Sprintf("ConfigMap %s/%s records a copy that this plugin cannot read: use the version that began it",
		v1alpha1.Namespace, string(u))
}

// HasPV reports whether the copy holds a PV of this name, or will make or remove one.
func (u UnfinishedCopy) HasPV(name string) bool {
	return name != "" && slices.ContainsFunc(u.Claims, func(c CopiedClaim) bool {
		return name == c.Old.Name || name == c.Kept || name == c.Target
	})
}

// HasVolume reports whether a claim leaves this volume or gets it. Before the commit a new volume still has its PV.
func (u UnfinishedCopy) HasVolume(id volume.ID) bool {
	return id != "" && slices.ContainsFunc(u.Claims, func(c CopiedClaim) bool {
		return id == pvinfo.ID(&c.Old) || id == pvinfo.ID(&c.New)
	})
}

// Finish is the command that goes on with it.
func (u UnfinishedCopy) Finish() string {
	return u.command(map[string]string{CopyBackAction: " --undo", GoBackAction: " --undo --discard-writes"}[u.Action])
}

// Cancel is the command that gives it up. It is empty once that is too late.
func (u UnfinishedCopy) Cancel() string {
	switch {
	case u.Committed:
		return ""
	case u.Action == CopyAction:
		return u.command(" --undo")
	}
	return u.command("")
}

func (u UnfinishedCopy) command(flags string) string {
	var names []string
	for _, c := range u.Claims {
		names = append(names, Quote(c.Claim.Name))
	}
	return fmt.Sprintf("kubectl localpath adopt --copy %s%s -n %s", strings.Join(names, " "), flags,
		Quote(u.Claims[0].Claim.Namespace))
}

// Clause says why one of its volumes is left alone.
func (u UnfinishedCopy) Clause() string {
	return "it is in an unfinished copy, which `" + u.Finish() + "` finishes"
}
