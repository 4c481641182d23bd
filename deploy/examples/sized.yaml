# A claim with a hard size, and a pod that cannot write past it. docs/sizes.md tries that.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: sized
spec:
  storageClassName: localpath-sized
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 64Mi
---
apiVersion: v1
kind: Pod
metadata:
  name: sized
spec:
  containers:
    - name: sized
      image: busybox
      imagePullPolicy: IfNotPresent
      command:
        - sh
        - -ec
        - |
          trap exit TERM
          sleep 2147483647 & wait
      volumeMounts:
        - name: data
          mountPath: /data
  volumes:
    - name: data
      persistentVolumeClaim:
        claimName: sized
