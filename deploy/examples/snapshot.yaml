# A snapshot of the claim in pod.yaml, a claim restored from it, and a pod that shows its file.
# It needs snapshots to be on: see docs/install.md.
#
#   kubectl apply -f deploy/examples/pod.yaml && kubectl wait --for=condition=Ready pod/hello
#   kubectl apply -f deploy/examples/snapshot.yaml && kubectl wait --for=condition=Ready pod/restored
#   kubectl logs restored
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshot
metadata:
  name: hello
spec:
  volumeSnapshotClassName: localpath
  source:
    persistentVolumeClaimName: hello
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: restored
spec:
  storageClassName: localpath
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 1Gi
  # For a clone: {kind: PersistentVolumeClaim, name: hello}
  dataSource:
    apiGroup: snapshot.storage.k8s.io
    kind: VolumeSnapshot
    name: hello
---
apiVersion: v1
kind: Pod
metadata:
  name: restored
spec:
  containers:
    - name: restored
      image: busybox
      imagePullPolicy: IfNotPresent
      command:
        - sh
        - -ec
        - |
          trap exit TERM
          cat /data/starts
          sleep 2147483647 & wait
      volumeMounts:
        - name: data
          mountPath: /data
  volumes:
    - name: data
      persistentVolumeClaim:
        claimName: restored
