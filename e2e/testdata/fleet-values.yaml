# A fleet that sets the optional values of the chart.
replicas: 3
drainSeconds: 120
imagePullPolicy: Always
imagePullSecrets: [{name: registry}]
config:
  max_sessions: 10
  max_memory: 12GiB
  sandbox:
    cpus: 0.5
    pids: 1048576
    network: {allow: [github.com, "db.corp.internal:5432"]}
  workspace_store:
    endpoint: https://s3.us-east-1.amazonaws.com
    bucket: agent-workspaces
    iam_role: true
resources: {requests: {cpu: 4}}
maxUnavailable: 25%
serviceAccountAnnotations: {eks.amazonaws.com/role-arn: "arn:aws:iam::111122223333:role/envworker"}
podAnnotations: {prometheus.io/scrape: "false", note: "a: b # c"}
podLabels: {team: agents}
env: [{name: OTEL_SERVICE_NAME, value: workers}]
volumes: [{name: ca, configMap: {name: corp-ca}}]
volumeMounts: [{name: ca, mountPath: /etc/envworker/ca}]
nodeSelector: {pool: sandboxes}
tolerations: [{key: sandboxes, operator: Exists}]
affinity:
  podAntiAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      - {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {team: agents}}}
priorityClassName: system-cluster-critical
