# Required: s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or az://CONTAINER/PREFIX, made with `coldfold init`.
repository: ""

image:
  # Required: built from infra/image/Containerfile.
  repository: ""
  # Default: the chart's appVersion. A digest overrides the tag.
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# What every object's name starts with. Default: the release's name, with "-coldfold" unless it has that.
fullnameOverride: ""

# For every pod, executors included: the store's variables, such as AWS_REGION or AWS_ENDPOINT_URL.
# Prefer workload identity to keys, which must come from a Secret. No pod needs the passphrase.
env: []
envFrom: []
volumes: []
volumeMounts: []
podLabels: {}
podAnnotations: {}

# Workload identity. EKS Pod Identity needs no annotation.
serviceAccounts:
  # NAME-driver, which may manage pods, and NAME-worker, which has no access to Kubernetes.
  jobs:
    annotations: {}
  # NAME-metrics, which only reads the bucket.
  metrics:
    annotations: {}

timeZone: Etc/UTC

# A job waits up to waitBusyMinutes for another, and is stopped after deadlineMinutes in all.
# Engine "local" works inside the job's own pod and starts no executor.
jobs:
  dedup:
    enabled: true
    suspend: false
    schedule: "7 * * * *"
    engine: spark
    waitBusyMinutes: 45
    deadlineMinutes: 360
    extraArgs: []
    resources:
      requests: {cpu: "1", memory: 4Gi}
      limits: {memory: 4Gi}
  finalize:
    enabled: true
    suspend: false
    schedule: "*/5 * * * *"
    waitBusyMinutes: 4
    deadlineMinutes: 120
    extraArgs: []
    resources:
      requests: {cpu: 250m, memory: 1Gi}
      limits: {memory: 2Gi}
  gc:
    enabled: true
    suspend: false
    schedule: "0 3 * * 0"
    engine: spark
    waitBusyMinutes: 720
    deadlineMinutes: 2880
    extraArgs: []
    resources:
      requests: {cpu: "1", memory: 4Gi}
      limits: {memory: 4Gi}
  check:
    enabled: true
    suspend: false
    schedule: "0 3 * * 3"
    engine: spark
    waitBusyMinutes: 720
    deadlineMinutes: 1440
    extraArgs: []
    resources:
      requests: {cpu: "1", memory: 4Gi}
      limits: {memory: 4Gi}

# Each check also verifies the checksums of the next containers in a rotation that covers all of them.
# It reads the fraction due for the time since its last run, at one pass in 30 days, within both limits.
verify:
  # US dollars in 30 days, for requests and retrieval by the repository's price list. 0 reads no data.
  budgetDollars: 10
  # The maximum that one run reads.
  limit: 1TiB

# The jobs' own pods, and the metrics pod. They are always kept off spot nodes.
driver:
  # The Java part of the driver; the rest of the pod's memory is Python's.
  heapMiB: 1024
  scratchSize: 20Gi
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""

executors:
  # eks, karpenter, gke or aks: only that provider's spot nodes.
  # any: prefer the spot nodes of any of them, and use other nodes where there are none.
  spot: any
  # The count follows the pending work within these bounds. A run with no work starts none.
  min: 1
  max: 16
  cores: 2
  heapMiB: 2048
  # The stages run in Python, outside the Java heap: about 2 GiB for each core.
  pythonMiB: 4096
  # Shuffle files.
  scratchSize: 50Gi
  # A job that has had no executor for this long fails, so that it releases the lease.
  waitMinutes: 15
  # Time to migrate shuffle files to other executors when a node is reclaimed.
  terminationGracePeriodSeconds: 90
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""

spark:
  # Replaces or adds to Spark's settings. These show in pod specs, so put no secret here.
  settings: {}
  # A Secret whose key "secret" authenticates driver and executors to each other. Default: a random one.
  # Set this where the chart is rendered without a cluster (Argo CD), which would make a new one each time.
  existingSecret: ""

networkPolicy:
  enabled: true
  # The store, the token service and the Kubernetes API. DNS and the identity agent are always allowed.
  egressPorts: [443, 6443]
  extraEgress: []
  # Who may scrape the metrics, as NetworkPolicy peers. Default: any pod in the cluster.
  metricsFrom:
    - namespaceSelector: {}

metrics:
  enabled: true
  port: 9464
  # Each refresh costs about eight LIST requests, and two GETs for each system.
  refreshMinutes: 5
  # As for `coldfold status`, such as [26h, db1/weekly=8d]. Default: from each series' period.
  overdueAfter: []
  resources:
    requests: {cpu: 20m, memory: 256Mi}
    limits: {memory: 1Gi}
  # A ServiceMonitor and a PrometheusRule. auto: if the cluster has the Prometheus Operator.
  operator: auto
  # What your Prometheus selects them by, such as {release: kube-prometheus-stack}.
  operatorLabels: {}
  alerts:
    stuckUploadHours: 12
    gcOverdueDays: 15
