# Values for the prometheus-adapter chart. They define the metric that envworker's chart scales on.
# Every worker reports the same queue, so its depth counts once.
rules:
  external:
    - seriesQuery: envworker_sessions_awake
      resources:
        overrides:
          namespace: {resource: namespace}
      name: {as: envworker_demand}
      metricsQuery: >-
        sum(envworker_sessions_awake{<<.LabelMatchers>>})
        + (max(envworker_queue_depth{<<.LabelMatchers>>}) or vector(0))
