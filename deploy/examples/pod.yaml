# A claim and a pod that adds a line to a file on it each time it starts.
#
#   kubectl apply -f deploy/examples/pod.yaml
#   kubectl logs hello
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: hello
spec:
  storageClassName: localpath
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 1Gi
---
apiVersion: v1
kind: Pod
metadata:
  name: hello
spec:
  containers:
    - name: hello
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
        claimName: hello
