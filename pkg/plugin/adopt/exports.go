package adopt

import (
	"cmp"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
)

func sameHost(a, b string) bool {
	return a != "" && strings.EqualFold(strings.Trim(a, "[]."), strings.Trim(b, "[]."))
}

// pathsOf lists where a node has a server's folder. It resolves no name, since the user's machine may see other hosts
// than the nodes do.
func pathsOf(exports []nodeapi.Export, folder remote) (paths []string) {
	for i, e := range exports {
		top := path.Join("/", e.Remote)
		if !sameHost(e.Server, folder.server) && !sameHost(e.Address, folder.server) ||
			!pvinfo.Within(folder.path, top) {
			continue
		}
		at := path.Join(e.Path, strings.TrimPrefix(folder.path, top))
		covered := false // by a mount that is deeper, or later
		for j, other := range exports {
			covered = covered || pvinfo.Within(at, other.Path) &&
				(len(other.Path) > len(e.Path) || other.Path == e.Path && j > i)
		}
		if !covered {
			paths = append(paths, at)
		}
	}
	return paths
}

// nodePaths counts the nodes that have a server's folder, for each path at which one does.
func (s *clusterState) nodePaths(folder remote) map[string]int {
	counts := map[string]int{}
	for _, answer := range s.shared.ByNode {
		for _, at := range pathsOf(answer.Exports, folder) {
			counts[at]++
		}
	}
	return counts
}

// mustMount names the nodes on which a pod could use an nfs PV today. That is all of them but the control plane's and
// those that run no Linux, unless one of these pods is there.
func (s *clusterState) mustMount(pods []string) (names []string) {
	for _, node := range s.Nodes {
		exempt := cmp.Or(node.Labels[corev1.LabelOSStable], "linux") != "linux" ||
			slices.ContainsFunc(node.Spec.Taints, func(taint corev1.Taint) bool {
				return taint.Key == "node-role.kubernetes.io/control-plane" &&
					taint.Effect == corev1.TaintEffectNoSchedule
			})
		if !exempt || slices.Contains(pods, node.Name) {
			names = append(names, node.Name)
		}
	}
	return names
}

// locate gives the one path at which all these nodes have a server's folder. If some lack it, the error has the command
// that mounts root there.
func (s *clusterState) locate(folder, root remote, options, nodes []string) (string, error) {
	counts, below := s.nodePaths(folder), strings.TrimPrefix(folder.path, strings.TrimSuffix(root.path, "/"))
	at := path.Join("/mnt", cmp.Or(strings.Trim(path.Base(root.path), "/"), "nfs"), below)
	for _, candidate := range slices.Sorted(maps.Keys(counts)) {
		if counts[candidate] > counts[at] || counts[candidate] == counts[at] && s.configuredShare(candidate) != "" {
			at = candidate
		}
	}
	var lacking []string
	for _, node := range nodes {
		answer, answered := s.shared.ByNode[node]
		if !answered {
			return "", fmt.Errorf("node %s must have %s mounted, and %s. Mend that, or delete the Node if it is gone",
				node, root, s.shared.Obstacle(node, at))
		}
		if !slices.Contains(pathsOf(answer.Exports, folder), at) {
			lacking = append(lacking, node)
		}
	}
	if len(lacking) == 0 && counts[at] > 0 {
		return at, nil
	}
	point, fits := strings.CutSuffix(at, strings.TrimSuffix(below, "/"))
	if !fits { // the others have mounted the folder by itself
		point, root = at, folder
	}
	return "", fmt.Errorf("%s is not mounted at %s on %s, where no pod could use it any more. Run this there, and "+
		"add the mount to /etc/fstab: %s", root, point, cmp.Or(strings.Join(lacking, ", "), "any node"),
		mountCommand(root, point, options))
}

func mountCommand(root remote, point string, options []string) string {
	if strings.Contains(root.server, ":") && !strings.HasPrefix(root.server, "[") {
		root.server = "[" + root.server + "]"
	}
	words := []string{"mkdir -p", inventory.Quote(point), "&& mount -t nfs"}
	if _, clients := splitMountOptions(options); clients != nil {
		words = append(words, "-o", inventory.Quote(strings.Join(clients, ",")))
	}
	return strings.Join(append(words, inventory.Quote(root.String()), inventory.Quote(point)), " ")
}

// nfsDirectories lists an nfs PV's directory under each path that it has on the nodes, or else under the server's.
func (s *clusterState) nfsDirectories(of pvDirectory, folder remote) (directories []pvDirectory) {
	for _, at := range slices.Sorted(maps.Keys(s.nodePaths(folder))) {
		of.path = at
		directories = append(directories, of)
	}
	if directories == nil {
		of.path, of.onServer = folder.path, true
		directories = append(directories, of)
	}
	return directories
}
