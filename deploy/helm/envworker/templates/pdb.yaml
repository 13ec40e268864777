apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "envworker.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ toJson .Values.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "envworker.selector" . | nindent 6 }}
