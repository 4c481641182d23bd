# PostgreSQL with its data and its log on two claims, which are backed up together each hour.
# It needs the Secret of docs/backup.md. Applied to a new cluster, it comes up with its latest backup.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: localpath-backed-up
provisioner: localpath.csi
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
parameters:
  backup: "@hourly"
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: db
spec:
  serviceName: db
  selector:
    matchLabels:
      app: db
  template:
    metadata:
      labels:
        app: db
    spec:
      securityContext: {runAsUser: 999, runAsGroup: 999}
      containers:
        - name: postgres
          image: postgres:17
          imagePullPolicy: IfNotPresent
          env:
            - {name: PGDATA, value: /data/postgres}
            - {name: PGHOST, value: /tmp}
          # It listens only inside its pod: kubectl exec -it db-0 -- psql
          command:
            - sh
            - -ec
            - |
              [ -d "$PGDATA" ] || initdb --waldir=/wal/postgres --data-checksums --locale=C --auth=trust
              exec postgres -c listen_addresses= -c unix_socket_directories=/tmp -c jit=off
          readinessProbe:
            exec: {command: [psql, --command, select 1]}
            periodSeconds: 2
            timeoutSeconds: 10
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: wal, mountPath: /wal}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec: &claim
        storageClassName: localpath-backed-up
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 2Gi
    - metadata:
        name: wal
      spec: *claim
