{{- $resources := deepCopy .Values.resources }}
{{- $tolerations := .Values.tolerations }}
{{- if .Values.gpu.enabled }}
{{- $resources = merge $resources (dict "limits" (dict .Values.gpu.resource 1)) }}
{{- $tolerations = append $tolerations (dict "key" .Values.gpu.resource "operator" "Exists" "effect" "NoSchedule") }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "paged.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {{ toJson .Values.rollingUpdate }}
  selector:
    matchLabels:
      {{- include "paged.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "paged.selector" . | nindent 8 }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      automountServiceAccountToken: false
      # They would arrive as PAGED_* variables.
      enableServiceLinks: false
      # The last part is for the disk tier to flush.
      terminationGracePeriodSeconds: {{ add .Values.drain.delaySeconds .Values.drain.timeoutSeconds 15 }}
      securityContext: {{ toJson .Values.podSecurityContext }}
      {{- with .Values.gpu.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- with $tolerations }}
      tolerations: {{ toJson . }}
      {{- end }}
      {{- range $field, $value := pick .Values "nodeSelector" "affinity" "topologySpreadConstraints" }}
      {{- with $value }}
      {{ $field }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      containers:
        - name: paged
          image: {{ printf "%s:%s" .Values.image.repository .Values.image.tag | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            - {{ quote .Values.model }}
            - --device={{ ternary "cuda" "cpu" .Values.gpu.enabled }}
            - --log-format=json
            - --shutdown-delay={{ int .Values.drain.delaySeconds }}
            - --shutdown-timeout={{ int .Values.drain.timeoutSeconds }}
            {{- if .Values.apiKeys.secret }}
            - --api-key-file=/run/secrets/paged/keys
            {{- end }}
            {{- range .Values.args }}
            - {{ kindIs "string" . | ternary . (int64 .) | quote }}
            {{- end }}
          {{- if or .Values.hubToken.secret .Values.env }}
          env:
            {{- with .Values.hubToken.secret }}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: {{ quote . }}, key: {{ quote $.Values.hubToken.key }} }
            {{- end }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- end }}
          ports:
            - { name: api, containerPort: 8000 }
          startupProbe:
            httpGet: { path: /health, port: api }
            periodSeconds: 2
            failureThreshold: {{ div .Values.startupSeconds 2 }}
          readinessProbe:
            httpGet: { path: /health, port: api }
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: { path: /livez, port: api }
            periodSeconds: 10
            timeoutSeconds: 5
          resources: {{ toJson $resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            {{- include "paged.confined" . | nindent 12 }}
          volumeMounts:
            - { name: data, mountPath: /data }
            {{- if .Values.apiKeys.secret }}
            - { name: keys, mountPath: /run/secrets/paged, readOnly: true }
            {{- end }}
            {{- with .Values.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: data
          {{- with .Values.data.claim }}
          persistentVolumeClaim: { claimName: {{ quote . }} }
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- with .Values.apiKeys.secret }}
        - name: keys
          secret:
            secretName: {{ quote . }}
            items: [{ key: {{ quote $.Values.apiKeys.key }}, path: keys }]
        {{- end }}
        {{- with .Values.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
