package harness

import (
	"encoding/json"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
)

// CutOff drops all that a node and its pods send to or get from others, with nftables in its own network namespace.
func (n *Node) CutOff() (heal func()) {
	n.s.t.Helper()
	n.needOwn()
	const script = `PATH=$PATH:/usr/sbin:/sbin
		for rule in "INPUT -i" "OUTPUT -o" "FORWARD -i" "FORWARD -o"; do iptables-nft "$1" $rule eth0 -j DROP; done`
	n.Run(script, "-I")
	return func() { n.Run(script, "-D") }
}

// TaintOutOfService says that a node is off, as its administrator would.
func (n *Node) TaintOutOfService() (undo func()) {
	n.s.t.Helper()
	n.needOwn()
	taint := func(suffix string) {
		_, err := n.s.Kubectl("taint", "node", n.Name, corev1.TaintNodeOutOfService+"=nodeshutdown:NoExecute"+suffix)
		n.s.Must(err)
	}
	taint("")
	return func() { taint("-") }
}

// Standby is what a claim's own node says of its standby.
func (s *Scenario) Standby(claim string) (nodeapi.Standby, error) {
	v := s.WaitVolume(claim)
	driver, err := s.driverPod(v.Node.Name)
	if err != nil {
		return nodeapi.Standby{}, err
	}
	out, err := s.Kubectl("--namespace", DriverNamespace, "exec", driver.Name, "--container=driver", "--",
		"localpath-csi", "volumes", "--output=json")
	var inventory nodeapi.Inventory
	if err := errors.Join(err, json.Unmarshal([]byte(out), &inventory)); err != nil {
		return nodeapi.Standby{}, err
	}
	for _, found := range inventory.Volumes {
		if found.ID == pvinfo.ID(v.PV) && found.Standby != nil {
			return *found.Standby, nil
		}
	}
	return nodeapi.Standby{}, errors.New("it has none")
}

// WaitStandby waits until a claim's standby holds all that has been written by now.
func (s *Scenario) WaitStandby(claim string) nodeapi.Standby {
	s.t.Helper()
	return s.WaitStandbyOf(claim, time.Now())
}

// WaitStandbyOf waits until a claim's standby holds a later instant than this.
func (s *Scenario) WaitStandbyOf(claim string, after time.Time) (standby nodeapi.Standby) {
	s.t.Helper()
	s.Eventually("the standby of "+claim, func() (err error) {
		if standby, err = s.Standby(claim); err == nil && !standby.Instant.After(after) {
			return fmt.Errorf("it is %+v", standby)
		}
		return err
	})
	return standby
}
