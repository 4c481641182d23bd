apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: localpath.csi
  labels:
    app.kubernetes.io/name: localpath-csi
spec:
  attachRequired: false
  podInfoOnMount: true
  storageCapacity: true
  fsGroupPolicy: File
  seLinuxMount: false
  volumeLifecycleModes: [Persistent]
