{{- if .Values.podMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "paged.metadata" . | nindent 2 }}
    {{- with .Values.podMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  # job="paged", as the alert rules expect.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "paged.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - { port: api, path: /metrics, interval: {{ quote .Values.podMonitor.interval }} }
{{- end }}
