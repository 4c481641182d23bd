{{- define "localpath.image" -}}
{{ .Values.image.registry }}/localpath-csi:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- /* Any text as one argument of a container. The kubelet would expand $(NAME) in it. */}}
{{- define "localpath.argument" -}}
{{ if regexMatch "^[A-Za-z0-9=/._-]+$" . }}{{ . }}{{ else }}{{ replace "$" "$$" . | toJson }}{{ end }}
{{- end }}
