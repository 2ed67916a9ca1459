{{- if .Values.collect.enabled }}
{{- $collect := list . "collect" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "rankstream.metadata" $collect | nindent 2 }}
spec:
  replicas: 1
  strategy: { type: Recreate }
  selector:
    matchLabels:
      {{- include "rankstream.selector" $collect | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "rankstream.selector" $collect | nindent 8 }}
      annotations:
        {{- include "rankstream.annotations" . | nindent 8 }}
    spec:
      {{- include "rankstream.pod" . | nindent 6 }}
        - name: data
          persistentVolumeClaim: { claimName: {{ include "rankstream.claim" . }} }
      containers:
        - name: collect
          command: [rankstream, collect, --data, /data, --window, {{ quote .Values.collect.window }}, --every, {{ quote .Values.collect.every }}]
          resources: {{ toJson .Values.collect.resources }}
          {{- include "rankstream.container" . | nindent 10 }}
            - { name: data, mountPath: /data }
{{- if not .Values.collect.existingClaim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "rankstream.metadata" (list . "data") | nindent 2 }}
  annotations:
    # The log cannot be collected again once Kafka has dropped it, so `helm uninstall` leaves it.
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.collect.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: { storage: {{ quote .Values.collect.size }} }
{{- end }}
{{- end }}
