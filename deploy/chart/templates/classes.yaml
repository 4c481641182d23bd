{{- $classes := .Values.classes | default dict }}
{{- if and .Values.defaultClass (not (kindIs "map" (get $classes .Values.defaultClass))) }}
{{- fail (printf "defaultClass is %q: name one of classes, or leave it empty" .Values.defaultClass) }}
{{- end }}
{{- range $name, $class := $classes }}
{{- if kindIs "map" $class }}
---
{{- if eq (dig "parameters" "sizeLimit" "" $class) "hard" }}
# Hard sizes: the space is reserved, and a write past the size fails.
{{- else }}
# Soft sizes: a claim of any size binds while the disk has room, and overuse raises a warning.
{{- end }}
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: {{ toYaml $name }}
  labels:
    app.kubernetes.io/name: localpath-csi
  {{- if eq $name ($.Values.defaultClass | default "") }}
  annotations:
    storageclass.kubernetes.io/is-default-class: "true"
  {{- end }}
provisioner: localpath.csi
{{- with $class.parameters }}
parameters:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with $class.mountOptions }}
mountOptions: {{ toJson . }}
{{- end }}
volumeBindingMode: {{ $class.volumeBindingMode | default "WaitForFirstConsumer" }}
reclaimPolicy: {{ $class.reclaimPolicy | default "Delete" }}
allowVolumeExpansion: true
{{- end }}
{{- end }}
