{{- /* The plugin looks for the driver in this namespace. Helm needs a release's own to exist beforehand. */}}
{{- if ne .Release.Namespace "localpath-system" }}
apiVersion: v1
kind: Namespace
metadata:
  name: localpath-system
  annotations:
    # localpath-config lives here, and is not Helm's to delete.
    helm.sh/resource-policy: keep
    # OpenShift's default node selector would keep the driver off some nodes.
    openshift.io/node-selector: ""
  labels:
    app.kubernetes.io/name: localpath-csi
    # The driver mounts directories into pods, which takes a privileged container.
    pod-security.kubernetes.io/enforce: privileged
    pod-security.kubernetes.io/audit: privileged
    pod-security.kubernetes.io/warn: privileged
{{- end }}
