{{- with .Values.autoscaling }}
{{- if .enabled }}
{{- if gt (int .minReplicas) (int .maxReplicas) }}{{ fail "autoscaling.minReplicas is above autoscaling.maxReplicas" }}{{ end }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "envworker.metadata" $ | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: {{ include "envworker.name" $ }}}
  minReplicas: {{ int .minReplicas }}
  maxReplicas: {{ int .maxReplicas }}
  metrics:
    - type: External
      external:
        metric:
          name: envworker_demand
          selector:
            matchLabels: {app_kubernetes_io_instance: {{ quote $.Release.Name }}}
        target:
          type: AverageValue
          averageValue: {{ mul $.Values.config.max_sessions .utilization 10 }}m
  behavior:
    scaleDown: # slowly, since a worker that goes takes its sandboxes' processes with it
      stabilizationWindowSeconds: {{ int .scaleDownAfterSeconds }}
      policies:
        - {type: Pods, value: 1, periodSeconds: 120}
{{- end }}
{{- end }}
