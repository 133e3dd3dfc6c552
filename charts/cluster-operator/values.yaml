image:
  repository: quorate
  tag: dev
  pullPolicy: IfNotPresent

# One replica works at a time; the others stand by.
replicas: 1

# all: serve every namespace. namespace: serve, and have rights in, only the release's own.
# annotated: serve, in every namespace, the clusters annotated etcd.database.coreos.com/scope=clusterwide.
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

resources:
  requests: {cpu: 10m, memory: 64Mi}
  limits: {memory: 256Mi}

crds:
  # Whether this release owns the EtcdCluster CRD. Only one in a Kubernetes cluster can. Uninstalling leaves it.
  install: true

# How often each member is asked for its health.
probePeriod: 5s
