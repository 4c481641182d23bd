# A class that keeps a deleted claim's data for a week, a claim of that class, and a pod that writes to it.
# docs/trash.md deletes the claim and restores it.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: localpath-trash
provisioner: localpath.csi
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
parameters:
  keepDeletedFor: 7d
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: notes
spec:
  storageClassName: localpath-trash
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 1Gi
---
apiVersion: v1
kind: Pod
metadata:
  name: notes
spec:
  containers:
    - name: notes
      image: busybox
      imagePullPolicy: IfNotPresent
      command:
        - sh
        - -ec
        - |
          trap exit TERM
          echo "$(hostname) started at $(date)" >>/data/starts
          cat /data/starts
          sleep 2147483647 & wait
      volumeMounts:
        - name: data
          mountPath: /data
  volumes:
    - name: data
      persistentVolumeClaim:
        claimName: notes
