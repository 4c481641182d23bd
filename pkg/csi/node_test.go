package csi

import (
	"errors"
	"reflect"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

type publishRecorder struct {
	Engine
	got *engine.PublishRequest
}

func (r *publishRecorder) Publish(request engine.PublishRequest) error {
	r.got = &request
	return nil
}

func TestWhatAPublishAsksOfTheEngine(t *testing.T) {
	type request = csi.NodePublishVolumeRequest
	for name, c := range map[string]struct {
		change func(*request)
		want   *engine.PublishRequest // nil if it is refused
	}{
		"plain":     {func(*request) {}, &engine.PublishRequest{}},
		"read-only": {func(r *request) { r.Readonly = true }, &engine.PublishRequest{Flags: volume.ReadOnly}},
		"ReadWriteOncePod": {func(r *request) {
			r.VolumeCapability.AccessMode.Mode = csi.VolumeCapability_AccessMode_SINGLE_NODE_SINGLE_WRITER
		}, &engine.PublishRequest{Exclusive: true}},
		"ReadOnlyMany": {func(r *request) {
			r.VolumeCapability.AccessMode.Mode = csi.VolumeCapability_AccessMode_MULTI_NODE_READER_ONLY
		}, &engine.PublishRequest{ReaderOnly: true}},
		"block": {func(r *request) {
			r.VolumeCapability.AccessType = &csi.VolumeCapability_Block{Block: &csi.VolumeCapability_BlockVolume{}}
		}, &engine.PublishRequest{Block: true}},
		"fsGroup": {func(r *request) {
			r.VolumeCapability.GetMount().VolumeMountGroup = "999"
			r.VolumeContext = map[string]string{
				"csi.storage.k8s.io/pod.namespace": "shop", "csi.storage.k8s.io/pod.name": "db",
			}
		}, &engine.PublishRequest{FSGroup: &engine.FSGroup{GID: 999, PodNamespace: "shop", PodName: "db"}}},
		"a group's name": {func(r *request) { r.VolumeCapability.GetMount().VolumeMountGroup = "staff" }, nil},
		"no access mode": {func(r *request) { r.VolumeCapability.AccessMode = nil }, nil},
	} {
		r := &request{VolumeId: "id", TargetPath: "/target", VolumeCapability: &csi.VolumeCapability{
			AccessMode: &csi.VolumeCapability_AccessMode{Mode: csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER},
			AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{}},
		}}
		c.change(r)
		if c.want != nil {
			c.want.ID, c.want.Target = "id", "/target"
		}
		recorder := &publishRecorder{}
		_, err := (&node{engine: recorder}).NodePublishVolume(t.Context(), r)
		if errors.Is(err, volume.ErrInvalid) != (c.want == nil) || !reflect.DeepEqual(recorder.got, c.want) {
			t.Errorf("%s: got %+v and %v, want %+v", name, recorder.got, err, c.want)
		}
	}
}
