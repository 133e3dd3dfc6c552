image:
  repository: quorate
  tag: dev
  pullPolicy: IfNotPresent
imagePullSecrets: []

# One replica works at a time; the others stand by.
replicas: 1
# With several replicas, keeps one through a drain.
podDisruptionBudget:
  enabled: true

# all: serve every namespace. namespace: serve, and have permissions in, only the release's own.
watch: all

# text or json
logFormat: text

leaderElection:
  # How long a standby waits for a silent holder.
  leaseDuration: 15s
  # How long the holder works on without a renewal. Must be shorter than leaseDuration.
  renewDeadline: 10s
  # How often the holder renews.
  retryPeriod: 2s

# How many snapshots may be uploaded at once. Each takes about 16Mi, and 22Mi for 8 GiB, so change the memory limit with it.
maxConcurrentBackups: 10

resources:
  requests: {cpu: 10m, memory: 64Mi}
  # A change log that catches up takes about 0.8Mi.
  limits: {memory: 512Mi}

# Lets an object that names no credentials use the operator's own cloud identity. Whoever may create such an object, in
# any namespace served, can then reach every bucket that the identity can.
ambientCredentials: false

nodeSelector: {}
tolerations: []
# Replaces the default, which prefers to put replicas on different nodes.
affinity: {}
topologySpreadConstraints: []
priorityClassName: ""

# For every object but the CRD.
commonLabels: {}
podLabels: {}
podAnnotations: {}
# docs/stores.md says what each cloud's workload identity needs.
serviceAccount:
  annotations: {}
extraEnv: []

# Covers the operator's own pods.
networkPolicy:
  enabled: false
  # The peers that may reach the metrics port. Nothing else is let in.
  metricsFrom: []
  # Egress rules. With none, egress is not limited.
  egress: []

# docs/monitoring.md explains these.
monitoring:
  # Puts prometheus.io/scrape and prometheus.io/port on the operator's pods.
  scrapeAnnotations: false
  podMonitor:
    enabled: false
    interval: 30s
    labels: {}
  alerts:
    enabled: false
    # PrometheusRule, or ConfigMap for a plain rule file.
    kind: PrometheusRule
    labels: {}
    # Added to each alert, for routing.
    ruleLabels: {}
    # Where your people can read docs/troubleshooting.md.
    runbookUrl: docs/troubleshooting.md
    # By an alert's name: {enabled, for, severity, threshold}.
    overrides: {}

# Lets Kubernetes' roles view and edit read EtcdBackups, and admin also write them.
# With ambientCredentials, admin too may only read.
aggregateRoles: true

crds:
  # Whether this release owns the EtcdBackup CRD. Only one in a Kubernetes cluster can. Uninstalling leaves it.
  install: true
