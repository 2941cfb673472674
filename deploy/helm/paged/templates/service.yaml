apiVersion: v1
kind: Service
metadata:
  {{- include "paged.metadata" . | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "paged.selector" . | nindent 4 }}
  ports:
    # A gateway that speaks HTTP/2 to this port carries gRPC and the OpenAI API alike.
    - { name: api, port: {{ .Values.service.port }}, targetPort: api, appProtocol: kubernetes.io/h2c }
