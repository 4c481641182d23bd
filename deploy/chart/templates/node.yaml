apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: localpath-csi-node
  namespace: localpath-system
  labels:
    app.kubernetes.io/name: localpath-csi
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: localpath-csi
      app.kubernetes.io/component: node
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      # No surge: a disk serves one driver at a time.
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: localpath-csi
        app.kubernetes.io/component: node
      annotations:
        kubectl.kubernetes.io/default-container: driver
        prometheus.io/scrape: "true"
        prometheus.io/port: "9809"
    spec:
      serviceAccountName: localpath-csi-node
      # The process that thaws paused pods has to outlive this pod, and so its PID namespace.
      hostPID: true
      priorityClassName: system-node-critical
      nodeSelector:
        {{- toYaml .Values.node.nodeSelector | nindent 8 }}
      {{- with .Values.node.tolerations }}
      tolerations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      volumes:
        - name: kubelet
          hostPath:
            # The kubelet's directory (its --root-dir). Every other use refers to this line.
            path: &kubelet-dir {{ .Values.kubeletDir }}
            type: Directory
        - name: host
          hostPath:
            path: /
            type: Directory
        - name: state
          hostPath:
            # The state folder on the node. The container sees it at --state-dir, wherever it is.
            path: {{ .Values.stateDir | default "/var/lib/localpath-state" }}
            type: DirectoryOrCreate
        - name: proc
          hostPath:
            path: /proc
            type: Directory
      # Every container sets limits as well as requests, so that any ResourceQuota can admit the pod.
      initContainers:
        # The driver's view of the host needs the node's / to be a shared mount. Where it is not, as without systemd,
        # this does `mount --make-rshared /`. Elsewhere it changes nothing.
        - name: share-mounts
          image: {{ include "localpath.image" . }}
          imagePullPolicy: IfNotPresent
          args: [share-mounts, --host-proc=/host-proc]
          resources:
            {{- toYaml .Values.resources.driver | nindent 12 }}
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - name: proc
              mountPath: /host-proc
              readOnly: true
      containers:
        - name: driver
          image: {{ include "localpath.image" . }}
          imagePullPolicy: IfNotPresent
          args:
            - node
            - --endpoint=unix:///csi/csi.sock
            - --node-id=$(NODE_NAME)
            {{- if .Values.config }}
            - {{ include "localpath.argument" (print "--config-json=" (toJson .Values.config)) }}
            {{- else }}
            {{- range .Values.disks }}
            - {{ include "localpath.argument" (print "--data-dir=" .) }}
            {{- end }}
            {{- end }}
            {{- range .Values.memoryDisks }}
            - {{ include "localpath.argument" (print "--memory-disk=" .) }}
            {{- end }}
            # If you create this ConfigMap, its config.json replaces the disks above: see docs/disks.md.
            - --config-map=localpath-config
            - --state-dir=/var/lib/localpath-state
            - --host-root=/host
            - --http-endpoint=:9809
            - --transfer-endpoint=:9810
            {{- if .Values.snapshots.enabled }}
            - --snapshots
            {{- end }}
          env: &pod-identity
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: KUBELET_DIR
              value: *kubelet-dir
          ports:
            - name: http
              containerPort: 9809
            - name: transfer
              containerPort: 9810
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 300
          # Patient, because a restart also restarts the provisioner, and a busy disk is no reason for one.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            {{- toYaml .Values.resources.driver | nindent 12 }}
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - &socket
              name: kubelet
              subPath: plugins/localpath.csi
              mountPath: /csi
            - name: kubelet
              mountPath: *kubelet-dir
              mountPropagation: Bidirectional
            # The whole host, so that a disk which is mounted later appears without a restart.
            - name: host
              mountPath: /host
              # What a pod mounts inside its volume then reaches the disk, and from there the volume's other pods.
              mountPropagation: Bidirectional
            - name: state
              mountPath: /var/lib/localpath-state
        - name: provisioner
          image: {{ .Values.image.sidecarRegistry }}/csi-provisioner:v6.4.1
          imagePullPolicy: IfNotPresent
          args:
            # On this socket the driver also checks each claim against the cluster, and gives the node's labels.
            - --csi-address=/csi/provisioner.sock
            - --node-deployment
            - --node-deployment-base-delay=2s
            - --node-deployment-max-delay=10s
            - --strict-topology
            - --immediate-topology=false
            - --extra-create-metadata
            - --timeout=60s
            - --retry-interval-max=30s
            - --kube-api-qps=100
            - --kube-api-burst=300
            - --enable-capacity
            - --capacity-ownerref-level=0
            # After the driver restarts, the provisioner's next call makes it restart too. A short
            # poll usually gets that over with before a claim has to wait for it.
            - --capacity-poll-interval=15s
            - --kube-api-capacity-qps=10
            - --kube-api-capacity-burst=30
            # The controller does this job, also where the snapshot CRDs come later.
            - --snapshot-orphan-sweep-interval=0
          env: *pod-identity
          resources:
            {{- toYaml .Values.resources.provisioner | nindent 12 }}
          securityContext: &sidecar-security
            runAsUser: 0 # the sockets are root's
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            # SELinux keeps an ordinary container from the socket of a privileged one.
            seLinuxOptions: {type: spc_t}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - *socket
        - name: registrar
          image: {{ .Values.image.sidecarRegistry }}/csi-node-driver-registrar:v2.18.1
          imagePullPolicy: IfNotPresent
          args:
            - --csi-address=/csi/csi.sock
            - --kubelet-registration-path=$(KUBELET_DIR)/plugins/localpath.csi/csi.sock
            - --timeout=30s
          env:
            - name: KUBELET_DIR
              value: *kubelet-dir
          resources:
            {{- toYaml .Values.resources.registrar | nindent 12 }}
          securityContext: *sidecar-security
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - *socket
            - name: kubelet
              subPath: plugins_registry
              mountPath: /registration
        {{- if .Values.snapshots.enabled }}
        - name: snapshotter
          image: {{ .Values.image.sidecarRegistry }}/csi-snapshotter:v8.7.1
          imagePullPolicy: IfNotPresent
          args:
            - --csi-address=/csi/csi.sock
            - --node-deployment
            - --extra-create-metadata
            - --feature-gates=CSIVolumeGroupSnapshot=false
            # A copy that outlasts a call goes on, but shows as an error in the snapshot's status meanwhile.
            - --timeout=10m
            - --worker-threads=50
            - --retry-interval-max=30s
            - --kube-api-qps=50
            - --kube-api-burst=100
          env:
            # It serves the contents whose managed-by label has this value. A node's name can be too long
            # for a label, so the driver writes its pod's name there.
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          resources:
            {{- toYaml .Values.resources.snapshotter | nindent 12 }}
          securityContext: *sidecar-security
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - *socket
        {{- end }}
