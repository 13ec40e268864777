# Workers only dial out. This names the pods of the StatefulSet, and lets a ServiceMonitor find their metrics.
apiVersion: v1
kind: Service
metadata:
  {{- include "envworker.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "envworker.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: {{ include "envworker.port" . }}, targetPort: metrics}
