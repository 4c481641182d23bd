package harness

import (
	"fmt"
	"os"
	"path/filepath"
	"sync"
)

var peer struct {
	sync.Once
	manifest string
	err      error
}

// PeerManifest is local-path-provisioner's own manifest, from its Go module. LoadPeer gives the nodes its image.
func (s *Scenario) PeerManifest() string {
	s.t.Helper()
	peer.Do(func() {
		var source string
		var text []byte
		if source, peer.err = s.moduleDir("local-path", "github.com/rancher/local-path-provisioner"); peer.err == nil {
			text, peer.err = os.ReadFile(filepath.Join(source, "deploy/local-path-storage.yaml"))
		}
		peer.manifest = string(text) + peerQuota
	})
	s.Must(peer.err)
	return peer.manifest
}

// LoadPeer imports local-path-provisioner's image into the lab's nodes, once.
func (s *Scenario) LoadPeer() {
	s.t.Helper()
	s.NeedLab("it loads local-path-provisioner's image")
	s.lab.peerLoad.Do(func() {
		cache, err := os.UserCacheDir()
		if err == nil {
			err = s.LoadImages(filepath.Join(cache, "localpath-csi/images/peer/local-path-provisioner.tar"))
		}
		if err != nil {
			s.lab.peerErr = fmt.Errorf("%w: run 'tests/lab/setup peer'", err)
		}
	})
	s.Must(s.lab.peerErr)
}

// peerQuota admits local-path's helper pods, which have a system priority class: the lab limits those as GKE does.
const peerQuota = `
---
apiVersion: v1
kind: ResourceQuota
metadata:
  name: local-path-helpers
  namespace: local-path-storage
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions: [{scopeName: PriorityClass, operator: In, values: [system-node-critical]}]
`
