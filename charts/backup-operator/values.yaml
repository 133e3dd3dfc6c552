image:
  repository: quorate
  tag: dev
  pullPolicy: IfNotPresent

# One replica works at a time; the others stand by.
replicas: 1

# all: serve every namespace. namespace: serve, and have rights in, only the release's own.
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

# How many snapshots may be uploaded at once. Each takes about 16Mi, so change the memory limit with it.
maxConcurrentBackups: 10

resources:
  requests: {cpu: 10m, memory: 64Mi}
  limits: {memory: 256Mi}

# Lets an object that names no credentials use the operator's own cloud identity. Whoever may create such an object, in
# any namespace served, can then reach every bucket that the identity can.
ambientCredentials: false

# What a cloud's workload identity needs; docs/stores.md has each cloud's.
serviceAccount:
  annotations: {}
podLabels: {}
extraEnv: []

crds:
  # Whether this release owns the EtcdBackup CRD. Only one in a Kubernetes cluster can. Uninstalling leaves it.
  install: true
