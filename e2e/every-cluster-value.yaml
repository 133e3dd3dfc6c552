# For lint and the journeys: each value of the chart etcd-cluster that is off or empty by default.
name: every
size: 5
version: 3.5.30
repository: mirror.example/etcd
storage: {size: 8Gi, className: fast}
resources: {requests: {memory: 1Gi}}
auth:
  rootSecret: root
  users: [{name: app, permissions: [{prefix: /app/, access: ReadWrite}]}]
tls: {enabled: true, clientCertificates: Optional, extraNames: [etcd.example]}
allowFrom: [{namespaceSelector: {matchLabels: {team: shop}}}]
backup:
  enabled: true
  gcs: {path: bucket/every, gcpSecret: store}
  schedule: "0 3 * * *"
  retention: {hourly: 0, monthly: 12}
  recipients: [age1example]
drill: {enabled: true, schedule: "@weekly", decryptionSecret: key, expect: {minKeys: 100}}
monitoring: {enabled: true, labels: {release: prometheus}}
spec:
  pod: {priorityClassName: high}
  auth: {tokenLifetime: 1h}
