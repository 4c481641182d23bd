//go:build vm

package engine

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/engine/mount"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

const levelA, levelB = "s0:c1,c3", "s0:c2,c4"

var labelledKinds = map[string][]string{
	"dir": nil, "quota": quotaClass, "image": {"sizeLimit", "hard", "backend", "image"},
}

func TestVMSELinuxPodsThatShareAClaimKeepAccess(t *testing.T) {
	n := startConfined(t)
	for name, parameters := range labelledKinds {
		v := n.filled(name, parameters...)
		first := n.run(v, podSpec{level: levelA})
		testenv.Must(t, first.write())
		wantDenied(t, first.stranger().read())

		second := n.run(v, podSpec{level: levelB})
		both := func() error { return errors.Join(first.write(), second.write()) }
		testenv.Eventually(t, both)
		testenv.Must(t, errors.Join(first.shell("echo a >new"), second.shell("echo b >>new")))
		second.startContainer()
		testenv.Eventually(t, both)
		testenv.Eventually(t, func() error {
			if event := n.cluster.event(v); event != volume.EventSELinuxConflict {
				return fmt.Errorf("%s: the claim has the event %q", name, event)
			}
			return nil
		})

		n.stop()
		second.startContainer()
		wantDenied(t, first.read())
		n.restart()
		testenv.Eventually(t, both)
	}

	v := n.filled("subpath")
	first := n.run(v, podSpec{level: levelA, subPath: "sub"})
	second := n.run(v, podSpec{level: levelB, subPath: "sub"})
	testenv.Eventually(t, func() error { return errors.Join(first.write(), second.write()) })

	v = n.filled("short-job")
	first, second = n.run(v, podSpec{level: levelA}), n.run(v, podSpec{level: levelB})
	testenv.Must(t, n.patiently(func() error { return n.Unpublish(v.ID, second.target) }))
	n.labels.Scan(t.Context())
	testenv.Eventually(t, first.write)
}

func TestVMSELinuxPodsOfOneLevelStayIsolated(t *testing.T) {
	n := startConfined(t)
	for name, parameters := range labelledKinds {
		v := n.filled(name, parameters...)
		n.cluster.outage = 1
		reader := n.run(v, podSpec{level: "s0:c3,c1", explicit: true, readOnly: true}) // OpenShift's order
		// The kubelet's retry of a call that has done its work neither asks nor walks again.
		n.cluster.outage = 1
		testenv.Must(t, n.patiently(func() error {
			return n.Publish(PublishRequest{ID: v.ID, Target: reader.target, Flags: volume.ReadOnly})
		}))
		if n.cluster.outage == 0 {
			t.Errorf("%s: a repeated mount labelled the volume again", name)
		}
		testenv.Must(t, reader.read())
		wantDenied(t, reader.stranger().read())
		writer := n.run(v, podSpec{level: levelA, explicit: true})
		late := n.run(v, podSpec{level: levelA, explicit: true, readOnly: true})
		time.Sleep(7 * mount.LabelPoll)
		testenv.Must(t, errors.Join(writer.write(), reader.read(), late.read()))
		wantDenied(t, writer.stranger().read())
		if event := n.cluster.event(v); event != "" {
			t.Errorf("%s: the claim has the event %s", name, event)
		}
	}
}

// The runtime labels nothing for a pod whose claim is read-only, so the label must be right once it is mounted.
func TestVMSELinuxCopiesAreReadable(t *testing.T) {
	n := startConfined(t)
	wantReadable := func(v Volume, err error) {
		t.Helper()
		testenv.Must(t, err)
		reader := n.publish(v, podSpec{level: levelA, readOnly: true})
		testenv.Must(t, reader.read())
		if reader.write() == nil {
			t.Errorf("%s: a read-only pod wrote", v.Name)
		}
	}
	for name, parameters := range labelledKinds {
		v := n.filled(name, parameters...)
		wantReadable(n.tryCopy(name+"-restored", n.snapshotOf(v, name+"-snapshot"), 0, parameters...))
		writer := n.run(v, podSpec{level: levelB})
		wantReadable(v, nil)
		testenv.Must(t, writer.write())
	}

	other := &neighbour{node: startNode(t, testenv.NewFilesystem(t, "ext4", 64*mebibyte).Path+"/disk")}
	defer other.sending.Wait()
	n.options.Peers = other
	n.restart()
	unlabelled := other.create("far")
	testenv.Write(t, unlabelled.HostPath()+"/sub/data", "kept\n")
	wantReadable(n.tryCopy("fetched", unlabelled, 0))

	arriving, err := n.expect(unlabelled)
	testenv.Must(t, errors.Join(err, other.Fence(unlabelled.ID)))
	testenv.Must(t, transfer(t.Context(), other.node, n.node, unlabelled, arriving, func() {}))
	wantReadable(arriving, n.Activate(arriving.ID))

	base := testenv.NewFilesystem(t, "ext4", 64*mebibyte).Path + "/theirs/"
	theirs := base + "v"
	testenv.Write(t, theirs+"/sub/data", "kept\n")
	wantDenied(t, (&confinedPod{podSpec: podSpec{level: levelA}, mount: theirs}).read())
	wantReadable(n.Adopt(AdoptRequest{Name: "v", Size: 1, Path: theirs, Bases: []string{base}}))
}
