# Three replicas, each with a volume of its own, to which it adds a line each time it starts.
#
#   kubectl apply -f deploy/examples/statefulset.yaml
#   kubectl logs store-0
#
# The claims outlive the StatefulSet. To erase their data: kubectl delete pvc -l app=store
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: store
spec:
  replicas: 3
  serviceName: store
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app: store
  template:
    metadata:
      labels:
        app: store
    spec:
      # A preference, so that the replicas also run where there are fewer than three nodes.
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    app: store
      containers:
        - name: store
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
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        storageClassName: localpath
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 1Gi
