{{- if .Values.inferencePool.enabled -}}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  {{- include "paged.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "paged.selector" . | nindent 6 }}
  targetPorts: [{ number: 8000 }]
  endpointPickerRef:
    name: {{ include "paged.name" . }}-picker
    port: { number: 9002 }
    # Without the picker, requests are still served, only with fewer cache hits.
    failureMode: FailOpen
{{- with .Values.inferencePool.gateway.name }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "paged.metadata" $ | nindent 2 }}
spec:
  parentRefs:
    - name: {{ quote . }}
      namespace: {{ $.Values.inferencePool.gateway.namespace | default $.Release.Namespace | quote }}
  rules:
    - matches: [{ path: { type: PathPrefix, value: /v1 } }]
      backendRefs: [{ group: inference.networking.k8s.io, kind: InferencePool, name: {{ include "paged.name" $ }} }]
      # None: a gateway's default would cut long replies short.
      timeouts: { request: 0s }
{{- end }}
{{- end }}
