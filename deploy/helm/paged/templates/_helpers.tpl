{{/* Short enough for "-picker" to follow. */}}
{{- define "paged.name" -}}
{{- $name := contains "paged" .Release.Name | ternary .Release.Name (printf "%s-paged" .Release.Name) -}}
{{- $name | trunc 56 | trimSuffix "-" -}}
{{- end -}}

{{- define "paged.selector" -}}
app.kubernetes.io/name: paged
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "paged.pickerSelector" -}}
app.kubernetes.io/name: paged-picker
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "paged.origin" -}}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "paged.metadata" -}}
name: {{ include "paged.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "paged.selector" . | nindent 2 }}
  {{- include "paged.origin" . | nindent 2 }}
{{- end -}}

{{- define "paged.pickerMetadata" -}}
name: {{ include "paged.name" . }}-picker
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "paged.pickerSelector" . | nindent 2 }}
  {{- include "paged.origin" . | nindent 2 }}
{{- end -}}

{{- define "paged.confined" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: { drop: [ALL] }
{{- end -}}
