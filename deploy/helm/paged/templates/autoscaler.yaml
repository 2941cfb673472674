{{- if .Values.autoscaling.enabled -}}
{{- $scaling := .Values.autoscaling -}}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "paged.metadata" . | nindent 2 }}
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: {{ include "paged.name" . }} }
  minReplicas: {{ $scaling.minReplicas }}
  maxReplicas: {{ $scaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: { name: "vllm:num_requests_waiting" }
        target: { type: AverageValue, averageValue: {{ quote $scaling.waitingRequests }} }
    - type: Pods
      pods:
        metric: { name: "vllm:num_requests_running" }
        target: { type: AverageValue, averageValue: {{ quote $scaling.runningRequests }} }
  behavior:
    # A replica that goes takes its prefix cache with it.
    scaleDown:
      stabilizationWindowSeconds: {{ $scaling.scaleDownSeconds }}
      policies: [{ type: Pods, value: 1, periodSeconds: 60 }]
{{- end }}
