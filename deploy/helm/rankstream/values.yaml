# docs/kubernetes.md explains how to use these values.

# An image that has rankstream and your algorithm's code.
image: ""
imagePullSecrets: []
# The algorithm, as a path or a module in that image.
algorithm: ""

# The contents of the TOML file, which every pod reads. It becomes a ConfigMap, so keep secrets out of it.
# `brokers`, `redis` and `packages` are needed, here or in a secret.
config:
  serve:
    processes: 2

# The names of Secrets that you have made. Each key becomes a variable, such as RANKSTREAM_KAFKA_SASL_PASSWORD.
secrets: []
# The names of Secrets that hold files, such as certificates. Each is mounted at /run/secrets/NAME.
secretFiles: []
# Other variables, such as OTEL_EXPORTER_OTLP_ENDPOINT.
env: {}

# An existing service account, as for an IAM role.
serviceAccountName: ""
podAnnotations: {}
nodeSelector: {}
tolerations: []

workers:
  # The number of workers, unless autoscaling is on.
  replicas: 2
  port: 8080
  # A stopping worker goes on serving for this long, while the Service stops sending to it. It then drains for up to 20 s.
  stopDelaySeconds: 5
  maxUnavailable: 1
  resources:
    requests: { cpu: "2", memory: 2Gi }
    limits: { memory: 2Gi }
  autoscaling:
    # It needs an adapter that serves rankstream_lag as a custom metric.
    enabled: false
    minReplicas: 2
    # Workers beyond the number of partitions get no requests.
    maxReplicas: 8
    # The requests past the committed offsets, for each worker. A healthy worker has about a second's worth.
    targetLag: 5000

collect:
  enabled: false
  window: 1h
  every: 5m
  # The volume of the data directory. Without the name of an existing claim, the chart makes one.
  existingClaim: ""
  storageClassName: ""
  size: 50Gi
  resources:
    requests: { cpu: 250m, memory: 1Gi }

retrain:
  # It needs `collect`, and runs on the same node, since they share a volume.
  enabled: false
  schedule: "0 3 * * *"
  deadlineSeconds: 21600
  resources:
    requests: { cpu: "2", memory: 8Gi }
