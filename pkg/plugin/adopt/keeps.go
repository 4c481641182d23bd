package adopt

import (
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
)

// NFSSubdirKeeps reports whether a PV is nfs-subdir's, and that may keep its files even under the policy Delete.
func NFSSubdirKeeps(pv *corev1.PersistentVolume, classes []storagev1.StorageClass) bool {
	provisioner := pv.Annotations[provisionedByAnnotation]
	if pv.Spec.NFS == nil || provisioner == "" {
		return false
	}
	var s clusterState
	s.Classes = classes
	class := s.formerClass(pv)
	_, plain := s.rootOf(pv)
	var parameters map[string]string
	if class != nil {
		parameters = class.Parameters
	}
	if !isNFSSubdir(provisioner) && !plain &&
		parameters["pathPattern"]+parameters["onDelete"]+parameters[archiveParameter] == "" {
		return false
	}
	return fateOf(class, !plain) != erased // a pattern's directory may be nested
}
