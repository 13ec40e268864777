apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "envworker.metadata" . | nindent 2 }}
data:
  config.yaml: |
    {{- include "envworker.config" . | nindent 4 }}
