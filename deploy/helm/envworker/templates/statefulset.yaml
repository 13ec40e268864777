{{- $most := .Values.autoscaling.enabled | ternary .Values.autoscaling.maxReplicas .Values.replicas | int }}
{{- if and (gt $most 1) (not .Values.config.workspace_store) }}
{{- fail "more than one replica needs config.workspace_store: a session's next turn may land on any worker, and its files must follow it" }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "envworker.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  serviceName: {{ include "envworker.name" . }}
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "envworker.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{ merge (include "envworker.selector" . | fromYaml) .Values.podLabels | toJson }}
      {{- $annotations := dict "prometheus.io/scrape" "true" "prometheus.io/port" (include "envworker.port" .) }}
      {{- $_ := set $annotations "checksum/config" (include "envworker.config" . | sha256sum) }}
      annotations: {{ mergeOverwrite $annotations .Values.podAnnotations | toJson }}
    spec:
      serviceAccountName: {{ include "envworker.name" . }}
      # A Service named envworker-link would otherwise set variables that start with ENVWORKER_LINK_.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 30 }}
      {{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      containers:
        - name: worker
          image: {{ required "set image to the one that you built from the Dockerfile" .Values.image | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          args: [run, --log-format, json]
          securityContext:
            privileged: true
            runAsUser: 0
          envFrom:
            - secretRef:
                name: {{ required "set secretName to a Secret that holds the worker's variables" .Values.secretName | quote }}
          {{- with .Values.env }}
          env: {{ toJson . }}
          {{- end }}
          ports:
            - {name: metrics, containerPort: {{ include "envworker.port" . }}}
          livenessProbe: # patient, since a restart ends every sandbox's processes
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/envworker}
            - {name: config, mountPath: /etc/envworker/config.yaml, subPath: config.yaml, readOnly: true}
            {{- range .Values.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ include "envworker.name" . }}}
        {{- range .Values.volumes }}
        - {{ toJson . }}
        {{- end }}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ quote .Values.storage.size }}
