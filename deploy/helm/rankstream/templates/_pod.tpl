{{/* The labels that select one component's pods. It takes a list of the chart's context and the component's name. */}}
{{- define "rankstream.selector" -}}
app.kubernetes.io/name: rankstream
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "rankstream.name" -}}
{{ (first .).Release.Name | trunc 40 | trimSuffix "-" }}-{{ last . }}
{{- end }}

{{- define "rankstream.metadata" -}}
name: {{ include "rankstream.name" . }}
labels:
  {{- include "rankstream.selector" . | nindent 2 }}
{{- end }}

{{/* The annotations of every pod. The checksum restarts the pods when the TOML file changes. */}}
{{- define "rankstream.annotations" -}}
{{ merge (dict "checksum/config" (toToml .Values.config | sha256sum)) .Values.podAnnotations | toYaml }}
{{- end }}

{{/* What every pod has. It ends inside the list of volumes, so that a template can add to that. */}}
{{- define "rankstream.pod" -}}
enableServiceLinks: false
automountServiceAccountToken: false
serviceAccountName: {{ .Values.serviceAccountName | quote }}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: { type: RuntimeDefault }
volumes:
  - name: scratch
    emptyDir: {}
  - name: config
    configMap: { name: {{ include "rankstream.name" (list . "config") }} }
  {{- range $number, $name := .Values.secretFiles }}
  - name: secret-{{ $number }}
    secret: { secretName: {{ quote $name }} }
  {{- end }}
{{- end }}

{{/* What every container has. It ends inside the list of mounts. */}}
{{- define "rankstream.container" -}}
image: {{ required "set `image` to one that has rankstream and your algorithm" .Values.image | quote }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
env:
  - { name: RANKSTREAM_CONFIG, value: /etc/rankstream/rankstream.toml }
  - { name: HOME, value: /tmp }
  - { name: SQLITE_TMPDIR, value: /tmp }
  {{- range $name, $value := .Values.env }}
  - { name: {{ quote $name }}, value: {{ quote $value }} }
  {{- end }}
{{- with .Values.secrets }}
envFrom:
  {{- range . }}
  - secretRef: { name: {{ quote . }} }
  {{- end }}
{{- end }}
volumeMounts:
  - { name: scratch, mountPath: /tmp }
  - { name: config, mountPath: /etc/rankstream, readOnly: true }
  {{- range $number, $name := .Values.secretFiles }}
  - { name: secret-{{ $number }}, mountPath: {{ printf "/run/secrets/%s" $name | quote }}, readOnly: true }
  {{- end }}
{{- end }}

{{- define "rankstream.algorithm" -}}
{{ required "set `algorithm` to its path in the image" .Values.algorithm | quote }}
{{- end }}

{{- define "rankstream.claim" -}}
{{ .Values.collect.existingClaim | default (include "rankstream.name" (list . "data")) | quote }}
{{- end }}
