# The config of the worker in compose.yaml. config.example.yaml has every key.
metrics:
  listen: 127.0.0.1:9470 # for the health check
