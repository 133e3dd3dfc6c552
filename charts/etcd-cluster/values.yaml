# The EtcdCluster's name. By default it is the release's, or <release>-<alias> in a parent chart.
# Another name is another cluster, with no data.
name: ""

# 0 stops the members and keeps their volumes.
size: 3
# Empty, a new cluster takes the operator's default and keeps it.
version: ""
repository: ""

storage:
  # Empty, it is 5Gi. The quota follows it.
  size: ""
  className: ""
resources: {}

auth:
  enabled: true
  # A Secret with the key `password`. Empty, the operator makes root's password, in the Secret <name>-user-root.
  rootSecret: ""
  # Such as {name: app, permissions: [{prefix: /app/, access: ReadWrite}]}. Each gets the Secret <name>-user-<user>.
  users: []

# From CAs of the operator's. It cannot be turned on or off later.
tls:
  enabled: false
  # Optional is for clients that cannot present a certificate, and needs auth.
  clientCertificates: Required
  extraNames: []

# NetworkPolicy peers that may connect, beside the release's namespace.
allowFrom: []

# Snapshots on a schedule, and every change between them.
backup:
  enabled: false
  # Set one, as in an EtcdBackup, such as s3: {path: bucket/shop/etcd, awsSecret: store}.
  s3: {}
  abs: {}
  gcs: {}
  oss: {}
  schedule: "@hourly"
  retention: {hourly: 24, daily: 7, weekly: 4}
  # Public keys of age. They encrypt the backups, which then also hold the cluster's CAs, token key and passwords.
  recipients: []

# Restores the newest backup into a throwaway pod, and checks it.
drill:
  enabled: false
  schedule: "@daily"
  # A Secret with the private key of one of backup.recipients.
  decryptionSecret: ""
  # As an EtcdRestore's drill.expect, such as {minKeys: 100}.
  expect: {}

# A PodMonitor for the members. Leave it off if the cluster operator's chart already scrapes them.
monitoring:
  enabled: false
  labels: {}

# Any other field of the EtcdCluster's spec. It wins over the values above.
spec: {}
