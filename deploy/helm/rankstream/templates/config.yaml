{{- if regexMatch `(?im)^\s*"?[\w.]*(password|secret|user\.info|auth\.token|\binfo)"?\s*=|://[^/\s"]*@` (toToml .Values.config) }}
{{- fail "`config` holds a credential, and becomes a ConfigMap; put that in a Secret, and name it in `secrets`" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "rankstream.metadata" (list . "config") | nindent 2 }}
data:
  rankstream.toml: |
    {{- toToml .Values.config | nindent 4 }}
