{{- if .Values.retrain.enabled }}
{{- if not .Values.collect.enabled }}
{{- fail "`retrain` learns from what `collect` writes; set collect.enabled too" }}
{{- end }}
{{- $retrain := list . "retrain" }}
apiVersion: batch/v1
kind: CronJob
metadata:
  {{- include "rankstream.metadata" $retrain | nindent 2 }}
spec:
  schedule: {{ quote .Values.retrain.schedule }}
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      # A run that fails the gate changes nothing, and would fail it again.
      backoffLimit: 0
      activeDeadlineSeconds: {{ .Values.retrain.deadlineSeconds | int }}
      template:
        metadata:
          labels:
            {{- include "rankstream.selector" $retrain | nindent 12 }}
          annotations:
            {{- include "rankstream.annotations" . | nindent 12 }}
        spec:
          restartPolicy: Never
          affinity:
            podAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                - topologyKey: kubernetes.io/hostname
                  labelSelector:
                    matchLabels:
                      {{- include "rankstream.selector" (list . "collect") | nindent 22 }}
          {{- include "rankstream.pod" . | nindent 10 }}
            - name: data
              persistentVolumeClaim: { claimName: {{ include "rankstream.claim" . }} }
          containers:
            - name: retrain
              command: [rankstream, retrain, {{ include "rankstream.algorithm" . }}, --data, /data]
              resources: {{ toJson .Values.retrain.resources }}
              {{- include "rankstream.container" . | nindent 14 }}
                - { name: data, mountPath: /data }
{{- end }}
