package backup

import (
	"archive/tar"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/archive"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/nodeexec"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

type streamFunc func(stdin io.Reader, stdout io.Writer) ([]byte, error)

func (f streamFunc) Stream(
	_ context.Context, _ string, stdin io.Reader, stdout io.Writer, _ ...string,
) ([]byte, error) {
	return f(stdin, stdout)
}

func TestAnExportIsWholeOnlyIfItsNodeVouchesForEveryByte(t *testing.T) {
	var packed bytes.Buffer
	w := archive.NewWriter(&packed, archive.Label{})
	if err := errors.Join(w.Add(&archive.Entry{Path: ".", Type: tar.TypeDir}, nil), w.Close()); err != nil {
		t.Fatal(err)
	}
	whole, report := packed.Bytes(), fmt.Sprintf(`{"bytes":%d}`, packed.Len())
	for _, c := range []struct {
		sent    []byte
		report  string
		err     error
		failure string
	}{
		{whole, report, nil, ""},
		{whole[:len(whole)-1024], report, nil, "connection"},
		{whole[1024:], report, nil, "connection"},
		{whole, "", nil, "connection"},
		{whole, report, io.EOF, "connection"},
		{whole[:1024], "", &nodeexec.RefusalError{Message: "the disk is offline"}, "node n: the disk is offline"},
	} {
		var got bytes.Buffer
		_, err := Source{Node: "n"}.Export(t.Context(),
			streamFunc(func(lifeline io.Reader, stdout io.Writer) ([]byte, error) {
				if _, _ = stdout.Write(c.sent); c.failure == "" {
					_, _ = io.Copy(io.Discard, lifeline) // as a node does that is done
				}
				return []byte(c.report), c.err
			}), &got)
		_, _, unreadable := archive.Measure(&got, archive.Limit{})
		if ok := c.failure == ""; (err == nil) != ok || (unreadable == nil) != ok ||
			!strings.Contains(fmt.Sprint(err), c.failure) {
			t.Errorf("%d bytes and %q give %v, and read as %v; want %q", len(c.sent), c.report,
				err, unreadable, c.failure)
		}
	}
}

func TestAFailureToReadTheArchiveIsNotBlamedOnIt(t *testing.T) {
	p := &Plan{class: &storagev1.StorageClass{}}
	err := p.Apply(t.Context(), streamFunc(func(stdin io.Reader, _ io.Writer) ([]byte, error) {
		_, _ = io.Copy(io.Discard, stdin)
		return nil, &nodeexec.RefusalError{Message: "truncated"}
	}), iotest.ErrReader(io.ErrNoProgress))
	if !errors.Is(err, io.ErrNoProgress) {
		t.Error(err)
	}
}

func TestANodeDoesNotTakeForWholeWhatFailedAfterItsEnd(t *testing.T) {
	var packed bytes.Buffer
	if err := archive.NewWriter(&packed, archive.Label{}).Close(); err != nil {
		t.Fatal(err)
	}
	p := &Plan{class: &storagev1.StorageClass{}}
	err := p.Apply(t.Context(), streamFunc(func(stdin io.Reader, _ io.Writer) ([]byte, error) {
		received, _ := io.ReadAll(stdin) // as an exec does
		if _, _, err := archive.Measure(bytes.NewReader(received), archive.Limit{}); err == nil {
			t.Error("the node got a whole archive")
		}
		return nil, nil
	}), io.MultiReader(&packed, iotest.ErrReader(io.ErrNoProgress)))
	if !errors.Is(err, io.ErrNoProgress) {
		t.Error(err)
	}
}

func TestARefusalEndsAnInputThatHasStalled(t *testing.T) {
	stalled, _ := io.Pipe()
	defer stalled.Close()
	p := &Plan{class: &storagev1.StorageClass{}}
	err := p.Apply(t.Context(), streamFunc(func(stdin io.Reader, stdout io.Writer) ([]byte, error) {
		fmt.Fprintln(stdout)
		_, _ = io.Copy(io.Discard, stdin)
		return nil, &nodeexec.RefusalError{Message: "no room"}
	}), stalled)
	if !strings.Contains(fmt.Sprint(err), "no room") {
		t.Error(err)
	}
}

// oneDiskEach answers for nodes by their names.
type oneDiskEach map[string]nodeapi.Disk

func (d oneDiskEach) Drivers(context.Context) (map[string]*corev1.Pod, error) {
	pods := map[string]*corev1.Pod{}
	for name := range d {
		pods[name] = &corev1.Pod{}
	}
	return pods, nil
}

func (d oneDiskEach) Run(_ context.Context, node string, _, answer any, _ ...string) error {
	text, err := json.Marshal([]nodeapi.Disk{d[node]})
	return errors.Join(err, json.Unmarshal(text, answer))
}

func TestWhichClassAndNodeAnImportGets(t *testing.T) {
	named := func(name string) metav1.ObjectMeta {
		return metav1.ObjectMeta{Name: name, Labels: map[string]string{volume.TopologyKey: name}}
	}
	ours := func(name string, parameters map[string]string) *storagev1.StorageClass {
		return &storagev1.StorageClass{ObjectMeta: named(name), Provisioner: volume.DriverName, Parameters: parameters}
	}
	fenced := ours("fenced", nil)
	fenced.AllowedTopologies = []corev1.TopologySelectorTerm{{
		MatchLabelExpressions: []corev1.TopologySelectorLabelRequirement{
			{Key: volume.TopologyKey, Values: []string{"roomy"}},
		},
	}}
	for want, c := range map[string]struct {
		node string
		Request
	}{
		"plain on free":              {},
		"sized on roomy":             {Request: Request{Label: archive.Label{Hard: true, Block: true}}},
		"fenced on roomy":            {Request: Request{Class: "fenced"}},
		"plain on cordoned":          {node: "cordoned"},
		"free has no online disk":    {"free", Request{Class: "fenced"}},
		"offline has no online disk": {node: "offline"},
		"roomy has room for 50":      {Request: Request{Label: archive.Label{Hard: true, Size: 51}}},
		`no class "foreign"`:         {Request: Request{Class: "foreign"}},
		"unknown class parameter":    {Request: Request{Class: "misspelt"}},
	} {
		cluster := inventory.Cluster{
			Node: c.node, Timeout: time.Hour,
			Nodes: oneDiskEach{
				"free": {
					State: nodeapi.DiskOnline, Free: 90, Room: 10,
				}, "roomy": {State: nodeapi.DiskOnline, Free: 60, Room: 50},
				"cordoned": {
					State: nodeapi.DiskOnline, Free: 99, Room: 99,
				}, "offline": {State: nodeapi.DiskOffline, Free: 99, Room: 99},
			},
			Kube: fake.NewClientset(
				fenced, ours("plain", nil), ours("careful", map[string]string{"keepDeletedFor": "1h"}), ours("misspelt",
					map[string]string{"mdoe": "1"}),
				ours("sized", map[string]string{"sizeLimit": "hard"}), &storagev1.StorageClass{
					ObjectMeta: named("foreign"),
				},
				&corev1.Node{
					ObjectMeta: named("free"),
				}, &corev1.Node{ObjectMeta: named("roomy")}, &corev1.Node{ObjectMeta: named("offline")},
				&corev1.Node{ObjectMeta: named("cordoned"), Spec: corev1.NodeSpec{Unschedulable: true}}),
		}
		c.Claim = volume.Claim{Namespace: "shop", Name: "data"}
		plan, err := PlanImport(t.Context(), cluster, c.Request)
		got := fmt.Sprint(err)
		if err == nil {
			got = plan.Class + " on " + plan.Node
		}
		if !strings.Contains(got, want) {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
