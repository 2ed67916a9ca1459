{{- $workers := list . "workers" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "rankstream.metadata" $workers | nindent 2 }}
spec:
  {{- if not .Values.workers.autoscaling.enabled }}
  replicas: {{ .Values.workers.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels:
      {{- include "rankstream.selector" $workers | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "rankstream.selector" $workers | nindent 8 }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: {{ .Values.workers.port | quote }}
        {{- include "rankstream.annotations" . | nindent 8 }}
    spec:
      terminationGracePeriodSeconds: {{ add .Values.workers.stopDelaySeconds 30 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "rankstream.selector" $workers | nindent 14 }}
      {{- include "rankstream.pod" . | nindent 6 }}
      containers:
        - name: worker
          # The probes come from outside the pod. /rank answers there only with RANKSTREAM_HTTP_TOKEN.
          command: [rankstream, serve, {{ include "rankstream.algorithm" . }}, --http, "0.0.0.0:{{ .Values.workers.port }}"]
          ports:
            - { name: http, containerPort: {{ .Values.workers.port }} }
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
          lifecycle:
            preStop:
              exec: { command: [sleep, {{ .Values.workers.stopDelaySeconds | quote }}] }
          resources: {{ toJson .Values.workers.resources }}
          {{- include "rankstream.container" . | nindent 10 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "rankstream.metadata" $workers | nindent 2 }}
spec:
  selector:
    {{- include "rankstream.selector" $workers | nindent 4 }}
  ports:
    - { name: http, port: {{ .Values.workers.port }}, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "rankstream.metadata" $workers | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.workers.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "rankstream.selector" $workers | nindent 6 }}
{{- with .Values.workers.autoscaling }}
{{- if .enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "rankstream.metadata" $workers | nindent 2 }}
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: {{ include "rankstream.name" $workers }} }
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: { name: rankstream_lag }
        target: { type: AverageValue, averageValue: {{ .targetLag | int | quote }} }
  # Each change moves partitions, so workers leave slowly.
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - { type: Pods, value: 1, periodSeconds: 300 }
{{- end }}
{{- end }}
