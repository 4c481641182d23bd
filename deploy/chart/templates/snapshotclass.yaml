{{- /* Left out only where a cluster is known to lack the CRDs. Under `helm template` a lookup finds nothing. */}}
{{- if and .Values.snapshots.enabled
  (or (.Capabilities.APIVersions.Has "snapshot.storage.k8s.io/v1") (not (lookup "v1" "Namespace" "" "kube-system"))) }}
# If the cluster does not know this kind, install the snapshot CRDs and controller as in docs/install.md.
# The driver then makes this class by itself.
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata:
  name: localpath
  labels:
    app.kubernetes.io/name: localpath-csi
driver: localpath.csi
deletionPolicy: Delete
{{- end }}
