{{- if .Values.inferencePool.enabled -}}
{{- $picker := .Values.inferencePool.picker -}}
{{- $name := printf "%s-picker" (include "paged.name" .) -}}
# llm-d's endpoint picker. There is one, because it remembers in its own memory where each prefix went.
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "paged.pickerMetadata" . | nindent 2 }}
spec:
  replicas: 1
  selector:
    matchLabels:
      {{- include "paged.pickerSelector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "paged.pickerSelector" . | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}
      # Replies pass through it.
      terminationGracePeriodSeconds: {{ add .Values.drain.delaySeconds .Values.drain.timeoutSeconds }}
      securityContext: {{ toJson .Values.podSecurityContext }}
      containers:
        - name: picker
          image: {{ quote $picker.image }}
          args:
            - --pool-name={{ include "paged.name" . }}
            - --pool-namespace={{ .Release.Namespace }}
            - --zap-encoder=json
            - --tracing=false
            - --metrics-endpoint-auth=false
            - --enable-pprof=false
            - --config-text
            - |
              apiVersion: llm-d.ai/v1alpha1
              kind: EndpointPickerConfig
              plugins:
                - type: metrics-data-source
                - type: core-metrics-extractor
                - type: prefix-cache-scorer
                - type: queue-scorer
                - type: kv-cache-utilization-scorer
              schedulingProfiles:
                - name: default
                  plugins:
                    - { pluginRef: prefix-cache-scorer, weight: {{ $picker.weights.prefix }} }
                    - { pluginRef: queue-scorer, weight: {{ $picker.weights.queue }} }
                    - { pluginRef: kv-cache-utilization-scorer, weight: {{ $picker.weights.pool }} }
          ports:
            - { name: grpc, containerPort: 9002 }
            - { name: metrics, containerPort: 9090 }
          readinessProbe:
            grpc: { port: 9003, service: inference-extension }
            periodSeconds: 2
          livenessProbe:
            tcpSocket: { port: 9003 }
            initialDelaySeconds: 10
          resources: {{ toJson $picker.resources }}
          securityContext:
            {{- include "paged.confined" . | nindent 12 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "paged.pickerMetadata" . | nindent 2 }}
spec:
  selector:
    {{- include "paged.pickerSelector" . | nindent 4 }}
  ports:
    - { name: grpc-ext-proc, port: 9002, targetPort: grpc, appProtocol: kubernetes.io/h2c }
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "paged.pickerMetadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "paged.pickerMetadata" . | nindent 2 }}
rules:
  - { apiGroups: [""], resources: [pods], verbs: [get, list, watch] }
  - { apiGroups: [inference.networking.k8s.io], resources: [inferencepools], verbs: [get, list, watch] }
  - apiGroups: [llm-d.ai, inference.networking.x-k8s.io]
    resources: [inferenceobjectives, inferencemodelrewrites]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "paged.pickerMetadata" . | nindent 2 }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }} }
subjects: [{ kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }} }]
{{- end }}
