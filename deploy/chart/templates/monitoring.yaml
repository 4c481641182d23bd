{{- $labels := merge (dict "app.kubernetes.io/name" "localpath-csi") (.Values.monitoring.labels | default dict) }}
{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: v1
kind: Service
metadata:
  name: localpath-csi-metrics
  namespace: localpath-system
  labels:
    app.kubernetes.io/name: localpath-csi
    app.kubernetes.io/component: metrics
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: localpath-csi
  ports:
    - {name: http, port: 9809, targetPort: http}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: localpath-csi
  namespace: localpath-system
  labels:
    {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: localpath-csi
      app.kubernetes.io/component: metrics
  endpoints:
    - port: http
{{- end }}
{{- if .Values.monitoring.alertRules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: localpath-csi
  namespace: localpath-system
  labels:
    {{- toYaml $labels | nindent 4 }}
spec:
  {{- .Files.Get "alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: localpath-csi-dashboard
  namespace: localpath-system
  labels:
    {{- toYaml (merge (dict) $labels (dict "grafana_dashboard" "1")) | nindent 4 }}
data:
  localpath-csi.json: |
    {{- .Files.Get "dashboard.json" | trim | nindent 4 }}
{{- end }}
