{{- if .Values.snapshots.enabled }}
# If the cluster does not know this kind, install the snapshot CRDs and controller as in docs/install.md, and apply again.
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata:
  name: localpath
  labels:
    app.kubernetes.io/name: localpath-csi
driver: localpath.csi
deletionPolicy: Delete
{{- end }}
