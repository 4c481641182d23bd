{{- define "localpath.image" -}}
{{ .Values.image.registry }}/localpath-csi:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- /* Any text as one argument of a container. The kubelet would expand $(NAME) in it. */}}
{{- define "localpath.argument" -}}
{{ if regexMatch "^[A-Za-z0-9=/._-]+$" . }}{{ . }}{{ else }}{{ replace "$" "$$" . | toJson }}{{ end }}
{{- end }}

{{- define "localpath.binding" -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ . }}
  labels:
    app.kubernetes.io/name: localpath-csi
spec:
  policyName: {{ . }}
  validationActions: [Deny]
{{- end }}

{{- /* The variables with which a policy compares an object before and after a write. */}}
{{- define "localpath.objects" -}}
- name: resource
  expression: request.resource.resource
# dyn, because the kinds have different fields.
- name: old
  expression: dyn(oldObject)
- name: new
  expression: "request.operation == 'DELETE' ? dyn(oldObject) : dyn(object)"
- name: oldAnnotations
  expression: variables.old.metadata.?annotations.orValue({})
- name: newAnnotations
  expression: variables.new.metadata.?annotations.orValue({})
- name: oldFinalizers
  expression: variables.old.metadata.?finalizers.orValue([])
- name: newFinalizers
  expression: variables.new.metadata.?finalizers.orValue([])
{{- end }}
