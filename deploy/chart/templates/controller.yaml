# Growth, moves, failovers, adoption and pods with a nodeName need this. Volumes are created, mounted and deleted while it is down.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: localpath-csi-controller
  namespace: localpath-system
  labels:
    app.kubernetes.io/name: localpath-csi
spec:
  # No leader election: every step can be repeated, so a brief overlap of two pods does no harm.
  replicas: 1
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels:
      app.kubernetes.io/name: localpath-csi
      app.kubernetes.io/component: controller
  template:
    metadata:
      labels:
        app.kubernetes.io/name: localpath-csi
        app.kubernetes.io/component: controller
      annotations:
        kubectl.kubernetes.io/default-container: controller
        prometheus.io/scrape: "true"
        prometheus.io/port: "9809"
    spec:
      serviceAccountName: localpath-csi-controller
      priorityClassName: system-cluster-critical
      nodeSelector:
        {{- toYaml .Values.controller.nodeSelector | nindent 8 }}
      tolerations:
        {{- $keys := list }}
        {{- range .Values.controller.tolerations }}
        {{- $keys = append $keys .key }}
        {{- end }}
        # It fails volumes over, so it must not wait the usual five minutes on a node that is lost.
        # These come first, since the first toleration that matches a taint counts.
        {{- range list "node.kubernetes.io/not-ready" "node.kubernetes.io/unreachable" }}
        {{- if not (has . $keys) }}
        - {key: {{ . }}, operator: Exists, effect: NoExecute, tolerationSeconds: 3}
        {{- end }}
        {{- end }}
        {{- with .Values.controller.tolerations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: controller
          image: {{ include "localpath.image" . }}
          imagePullPolicy: IfNotPresent
          args:
            - controller
            # A pod's containers share /dev/shm. With an emptyDir, `kubectl drain` would need --delete-emptydir-data.
            - --endpoint=unix:///dev/shm/csi.sock
            - --http-endpoint=:9809
            {{- if .Values.snapshots.enabled }}
            - --snapshots
            {{- end }}
          env:
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_UID
              valueFrom: {fieldRef: {fieldPath: metadata.uid}}
          ports:
            - name: http
              containerPort: 9809
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            {{- toYaml .Values.resources.controller | nindent 12 }}
          securityContext: &unprivileged
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
        - name: resizer
          image: {{ .Values.image.sidecarRegistry }}/csi-resizer:v2.3.1
          imagePullPolicy: IfNotPresent
          args:
            - --csi-address=/dev/shm/csi.sock
            # Volumes grow while in use, so it need not watch every pod.
            - --handle-volume-inuse-error=false
            # Also how soon a refused size is tried again, in case room has been made.
            - --retry-interval-max=1m
            - --kube-api-qps=50
            - --kube-api-burst=100
          resources:
            {{- toYaml .Values.resources.resizer | nindent 12 }}
          securityContext: *unprivileged
          terminationMessagePolicy: FallbackToLogsOnError
