package harness

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

const fstab = "/var/fstab"

// Disk is a filesystem in a file of a node's, mounted through a loop device that frees itself on unmount.
type Disk struct {
	node  *Node
	image string // as the node names it
}

// NewDisk makes an empty filesystem of a type such as "ext4", in a sparse file of a size such as "256M".
func (n *Node) NewDisk(fsType, size string) *Disk {
	n.s.t.Helper()
	disk := &Disk{node: n, image: fmt.Sprintf("/var/disk%d.img", len(n.disks))}
	_, err := n.s.run("", "sh", "-ec", `PATH=$PATH:/usr/sbin:/sbin; truncate --size "$2" "$3"; "mkfs.$1" -q "$3"`,
		"sh", fsType, size, n.File(disk.image))
	n.s.Must(err)
	n.disks = append(n.disks, disk)
	return disk
}

// Mount mounts the disk on the running node, until it next goes down.
func (d *Disk) Mount(path string) {
	d.node.s.t.Helper()
	d.node.s.Must(os.MkdirAll(d.node.File(path), 0o755))
	d.node.Run(`mount -o loop "$1" "$2"`, d.image, path)
}

// MountAtBoot has the node mount the disk each time it boots, before its kubelet starts.
func (d *Disk) MountAtBoot(path string) {
	d.node.s.t.Helper()
	d.node.mountAtBoot(d.image, path, "loop")
}

// SkipAtBoot undoes MountAtBoot.
func (d *Disk) SkipAtBoot() {
	s, file := d.node.s, d.node.File(fstab)
	s.t.Helper()
	text, err := os.ReadFile(file)
	s.Must(err)
	lines := slices.DeleteFunc(strings.Split(string(text), "\n"), func(line string) bool {
		return strings.HasPrefix(line, d.image+" ")
	})
	s.Must(os.WriteFile(file, []byte(strings.Join(lines, "\n")), 0o644))
}

// ShareAtBoot gives these nodes one and the same empty folder at a path, as kind's extraMounts can.
func (s *Scenario) ShareAtBoot(path string, nodes ...*Node) {
	s.t.Helper()
	folder, err := os.MkdirTemp(s.lab.dir, "shared-")
	s.Must(err)
	for _, node := range nodes {
		node.mountAtBoot(folder, path, "bind")
	}
}

func (n *Node) mountAtBoot(source, path, options string) {
	n.s.t.Helper()
	n.s.Must(os.MkdirAll(n.File(path), 0o755))
	n.s.Must(appendLines(n.File(fstab), strings.Join([]string{source, filepath.Clean(path), "auto", options}, " ")))
}

// CutPower is Kill, except that the node's Disks lose what their filesystems had not yet written out.
// It copies each device just before the kill, so the node's pods must not be syncing at that moment.
func (n *Node) CutPower() {
	n.s.t.Helper()
	for _, disk := range n.disks {
		_, err := n.s.run("", "cp", "--sparse=always", n.File(disk.image), n.File(disk.image+".cut"))
		n.s.Must(err)
	}
	n.Kill()
	for _, disk := range n.disks {
		n.s.Must(os.Rename(n.File(disk.image+".cut"), n.File(disk.image)))
	}
}
