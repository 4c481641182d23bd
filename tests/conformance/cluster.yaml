# What a lab gets beside the shipped manifest.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: localpath-quota}
provisioner: localpath.csi
parameters: {sizeLimit: hard, backend: quota}
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: localpath-shared}
provisioner: localpath.csi
parameters: {storageClassConfig: shared}
allowVolumeExpansion: true
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: snapshot-controller, namespace: kube-system}
spec:
  selector: {matchLabels: {name: snapshot-controller}}
  template:
    metadata: {labels: {name: snapshot-controller}}
    spec:
      serviceAccountName: snapshot-controller
      containers: [{name: main, image: "registry.k8s.io/sig-storage/snapshot-controller:SNAPSHOTTER_TAG"}]
