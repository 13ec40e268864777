# It has no role. It is there to carry a cloud identity for the workspace store.
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "envworker.metadata" . | nindent 2 }}
  annotations: {{ toJson .Values.serviceAccountAnnotations }}
automountServiceAccountToken: false
