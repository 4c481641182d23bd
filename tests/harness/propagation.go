package harness

import (
	"os"
	"path/filepath"
)

// BootWithPrivateMounts is Boot for a node on which no mount is shared, as on one without systemd.
func (n *Node) BootWithPrivateMounts() {
	s := n.s
	s.t.Helper()
	n.needOwn()
	machine, err := os.Readlink("/proc/self/ns/mnt")
	s.Must(err)
	// Without its configuration the kubelet fails, and is tried again each second.
	config := filepath.Join(s.lab.dir, n.Hostname, "kubelet.yaml")
	s.Must(os.Rename(config, config+".held"))
	n.Boot()
	n.Run(`own=$(readlink /proc/self/ns/mnt)
		[ "$own" != "$1" ] || { echo "this is the machine's own mount namespace"; exit 1; }
		mount --make-rprivate /`, machine)
	s.Must(os.Rename(config+".held", config))
}

// Attached reports whether a loop device still holds the disk, as it does while any mount of it is left.
func (d *Disk) Attached() bool {
	d.node.s.t.Helper()
	return d.node.Run(`PATH=$PATH:/usr/sbin:/sbin; losetup --associated "$1"`, d.image) != ""
}
