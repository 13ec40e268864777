# Required: the image that you built from the Dockerfile, with its tag or digest.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# Required: a Secret whose keys become the worker's variables. It holds ANTHROPIC_ENVIRONMENT_ID and
# ANTHROPIC_ENVIRONMENT_KEY, or ENVWORKER_LINK_URL and ENVWORKER_LINK_TOKEN, and whatever config names with {env: NAME}.
secretName: ""

# More than one needs config.workspace_store.
replicas: 1

# envworker's config, as in config.example.yaml. The chart sets state_dir, drain and metrics.listen.
config:
  max_sessions: 16
  audit:
    stdout: true

# How long running calls get when a pod is told to stop. The pod gets 30 seconds more, to deliver their results.
drainSeconds: 30

# Sandboxes count towards these. Together they get at most 80% of the memory limit.
resources:
  requests: {cpu: "2", memory: 16Gi}
  limits: {memory: 16Gi}

# A volume for each worker. It must be ext4, XFS or Btrfs, not NFS. Kubernetes lets no upgrade change these two.
storage:
  size: 100Gi
  className: "" # the cluster's default

# How many workers a node drain may take at once.
maxUnavailable: 1

# Scales on the external metric envworker_demand: awake sessions plus queue depth. See prometheus-adapter.yaml.
autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 8
  utilization: 75 # percent of config.max_sessions
  scaleDownAfterSeconds: 900

serviceAccountAnnotations: {}
podAnnotations: {}
podLabels: {}
env: []
volumes: []
volumeMounts: []
nodeSelector:
  kubernetes.io/os: linux
tolerations: []
affinity: {}
priorityClassName: ""
