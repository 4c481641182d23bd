# A class whose volumes outlive their node. Another node keeps a copy that is at most a minute old.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: localpath-standby
provisioner: localpath.csi
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
parameters:
  standby: 1m
